"""The KV cache manager: a request's state from admission to release, and what is kept of it."""

from collections.abc import Sequence

from bonsai_mlx.backends.state import PAGE, Precision
from bonsai_mlx.engine.cache.disk import PromptCache
from bonsai_mlx.engine.cache.page_pool import PagePool
from bonsai_mlx.engine.cache.snapshots import snapshot_positions
from bonsai_mlx.engine.request import Request

# The share of KV memory in use above which `--kv auto` drops to q8, and the share below which it
# goes back. The gap keeps requests from alternating between precisions, which cannot share a page
# or a forward pass.
_DROP_ABOVE, _UNDO_BELOW = 0.6, 0.4


class PrecisionPolicy:
    """Chooses the KV precision of new requests. With `--kv auto`, it falls as memory fills."""

    def __init__(self, allowed: Sequence[Precision]) -> None:
        """`allowed` is one precision, or a fine and a coarse one."""
        self._allowed, self._dropped = allowed, False

    def choose(self, pressure: float) -> Precision:
        self._dropped = pressure >= _UNDO_BELOW if self._dropped else pressure > _DROP_ABOVE
        return self._allowed[-1 if self._dropped else 0]


class KVCacheManager:
    """Connects requests with the page pool and the prompt cache, and plans their snapshots."""

    def __init__(self, pool: PagePool, disk: PromptCache | None = None) -> None:
        self.pool, self._disk = pool, disk

    def admit(self, request: Request) -> bool:
        """Give a request pages and a slot, filled as far as is cached. Return whether they fit."""
        found = self.pool.allocate(request.precision, request.cache_keys, request.next_output)
        if not found:
            return False
        request.pages, request.slot, request.computed, matched = found
        if self._disk:
            matched = max(matched, self._disk.restore(request))
            self.pool.record(request.pages, request.cache_keys, found.computed, request.computed)
        if request.slot and not request.wants_states and (self.pool.keeps_snapshots or self._disk):
            end = request.next_output + 1
            if not self._disk:  # A snapshot is useless beyond the pages that memory can keep.
                end = min(end, self.pool.longest_kept(request.precision))
            forks = [position for position in request.forks if position > request.computed]
            positions = snapshot_positions(request.computed, end, matched, request.boundaries)
            request.snapshots_due = sorted({*positions, *forks})
            request.anchors = [*request.boundaries, *request.forks, end]
        return True

    def advance(self, request: Request, stop: int, committed: int) -> None:
        """Record a step that reached `stop`. Tokens after `committed` are pending in the slot."""
        self.pool.record(request.pages, request.cache_keys, request.computed, stop)
        start, request.computed = request.computed, stop
        due = request.snapshots_due[:1] == [stop]
        if slot := request.slot:
            slot.committed, slot.dirty = committed, False
            if due or (request.anchors and self._passes_snapshot_token(request, start)):
                request.snapshots_due = [at for at in request.snapshots_due if at > stop]
                self.pool.snapshot(slot, request.cache_keys[:stop], anchor=stop in request.anchors)
        if self._disk:
            self._disk.save(request, with_tail=due)

    def release(self, request: Request) -> None:
        """Take back a request's pages and slot, and cache what they hold."""
        if not request.pages:
            return
        if self._disk:
            self._disk.save(request, with_tail=True)
        held = request.pages, request.slot, request.cache_keys[: request.computed], request.anchors
        request.forget_state()
        self.pool.free(*held)

    def _passes_snapshot_token(self, request: Request, start: int) -> bool:
        """Whether the step computed one of `snapshot_tokens`, a page or more into the reply."""
        if start < request.anchors[-1] + PAGE:
            return False
        return not request.snapshot_tokens.isdisjoint(request.tokens[start : request.computed])
