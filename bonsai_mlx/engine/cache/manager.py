"""A request's state from admission to release, and what of it is kept for later requests."""

from bonsai_mlx.backends.state import PAGE
from bonsai_mlx.engine.cache.disk import PromptCache
from bonsai_mlx.engine.cache.page_pool import PagePool
from bonsai_mlx.engine.cache.snapshots import snapshot_places
from bonsai_mlx.engine.request import Request


class KVCacheManager:
    def __init__(self, pool: PagePool, disk: PromptCache | None = None) -> None:
        self.pool, self._disk = pool, disk

    def admit(self, r: Request) -> bool:
        """Give it pages and a slot, as far computed as memory or the disk has them."""
        if not (found := self.pool.acquire(r.precision, r.tokens, r.next_output)):
            return False
        r.pages, r.slot, r.computed, matched = found
        if self._disk:
            matched = max(matched, self._disk.restore(r))
            self.pool.record(r.pages, r.tokens, found.computed, r.computed)
        if r.slot and not r.wants_states and (self.pool.keeps_snapshots or self._disk):
            end = r.next_output + 1
            if not self._disk:
                end = min(end, self.pool.longest_kept(r.precision))
            forks = [place for place in r.forks if place > r.computed]
            places = snapshot_places(r.computed, end, matched, r.boundaries)
            r.snapshots_due = sorted({*places, *forks})
            r.anchors = [*r.boundaries, *r.forks, end]
        return True

    def advance(self, r: Request, stop: int, committed: int) -> None:
        """Record a step that reached `stop`. Tokens after `committed` are pending in the slot."""
        self.pool.record(r.pages, r.tokens, r.computed, stop)
        start, r.computed = r.computed, stop
        due = r.snapshots_due[:1] == [stop]
        if r.slot:
            r.slot.committed, r.slot.dirty = committed, False
            if due or (r.anchors and self._passes_snapshot_token(r, start)):
                r.snapshots_due = [at for at in r.snapshots_due if at > stop]
                self.pool.snapshot(r.slot, r.tokens[:stop], anchor=stop in r.anchors)
        if self._disk:
            self._disk.save(r, to_the_token=due)

    def release(self, r: Request) -> None:
        if not r.pages:
            return
        if self._disk:
            self._disk.save(r, to_the_token=True)
        held = r.pages, r.slot, r.tokens[: r.computed], r.anchors
        r.forget_state()
        self.pool.retire(*held)

    def _passes_snapshot_token(self, r: Request, start: int) -> bool:
        """Whether a long reply has just reached a part that clients may send back changed."""
        long = start >= r.anchors[-1] + PAGE
        return long and not r.snapshot_tokens.isdisjoint(r.tokens[start : r.computed])
