"""A request's state from admission to release, and what of it is kept for later requests."""

from bonsai_mlx.engine.pages import PagePool
from bonsai_mlx.engine.prompt_cache import PromptCache
from bonsai_mlx.engine.request import Request
from bonsai_mlx.engine.slots import snapshot_places


class Keeper:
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
            likely = [matched, *r.boundaries]
            r.snapshots_due = snapshot_places(r.computed, r.next_output + 1, likely)
        return True

    def advance(self, r: Request, stop: int, firm: int) -> None:
        """A step has computed it up to `stop`, and left those after `firm` pending in its slot."""
        self.pool.record(r.pages, r.tokens, r.computed, stop)
        r.computed = stop
        if r.slot:
            r.slot.firm, r.slot.torn = firm, False
        due = r.snapshots_due[:1] == [stop]
        if due and r.slot:
            del r.snapshots_due[0]
            self.pool.snapshot(r.slot, r.tokens[:stop])
        if self._disk:
            self._disk.save(r, to_the_token=due)

    def release(self, r: Request) -> None:
        if self._disk and r.pages:
            self._disk.save(r, to_the_token=True)
        pages, slot, tokens = r.pages, r.slot, r.tokens[: r.computed]
        r.forget_state()
        if slot:
            self.pool.release_slot(slot, tokens)
        self.pool.release(pages)
