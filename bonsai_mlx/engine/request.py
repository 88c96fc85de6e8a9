"""A request: one sequence, as the scheduler sees it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence, Set

from bonsai_mlx.backends.state import Precision, pages_for
from bonsai_mlx.backends.step import ImageTokens
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.engine.cache.prefix_cache import Page
from bonsai_mlx.engine.cache.snapshots import Slot
from bonsai_mlx.engine.speculative.drafter import Drafter
from bonsai_mlx.engine.vision.placement import PlacedImage, keys_through_images


class Request(ABC):
    """A sequence that receives the logits of each position from `next_output` on, in order.

    A subclass says what to do with them: generate a reply, score a text, or pool an embedding.
    """

    def __init__(self, tokens: list[int], next_output: int, limit: int) -> None:
        self.tokens = tokens
        self.next_output = next_output  # The first position whose logits it has yet to receive.
        self.limit = limit  # The most tokens that the sequence will ever have.
        self.set_images([])
        self.drafter: Drafter | None = None
        self.wants_states = False  # Whether it takes final normalized states in place of logits.
        # The next three decide where a hybrid's snapshots are taken; see cache/snapshots.py.
        self.boundaries: list[int] = []  # Where a later prompt is likely to diverge.
        self.snapshot_tokens: Set[int] = frozenset()  # Markers in a reply that trigger a snapshot.
        self.forks: list[int] = []  # Where other requests will resume from this request's state.
        self._forked_from: tuple[Request, int] | None = None
        self.done = False
        self.error: Exception | None = None

        # Set by the scheduler.
        self.forget_state()
        self.cached = 0  # Prompt tokens that the caches supplied at its first admission.
        self.precision = Precision.F16
        self.admitted_at: float | None = None

    @property
    def paused(self) -> bool:
        """Whether the reader has fallen so far behind that steps should leave the request out."""
        return False

    @property
    def cache_keys(self) -> list[int]:
        """Each token's key in the caches: its id, or for an image's token a part of its hash."""
        if not self._images:
            return self.tokens
        self._cache_keys += self.tokens[len(self._cache_keys) :]
        return self._cache_keys

    @property
    def uncomputed(self) -> int:
        """How many tokens are not yet computed, which is 1 during decode."""
        return len(self.tokens) - self.computed

    @property
    def decoding(self) -> bool:
        images_end = self.image_tokens[-1].stop if self.image_tokens else 0
        return bool(self.pages) and self.uncomputed == 1 and self.computed >= images_end

    @property
    def waits_for_fork(self) -> bool:
        """Whether an older request has yet to compute the tokens that the two share."""
        if not self._forked_from or self.admitted_at is not None:
            return False
        older, position = self._forked_from
        return not older.done and older.computed < position

    def fork_from(self, older: "Request", position: int) -> None:
        """Wait for `older` to compute the tokens before `position`. Call before either starts."""
        self._forked_from = older, position
        older.forks.append(position)

    def set_images(self, images: Sequence[PlacedImage]) -> None:
        """Say which images the pad tokens stand for. Call before the request starts."""
        self._images, self._cache_keys = images, keys_through_images(self.tokens, images)
        self.image_tokens: tuple[ImageTokens, ...] = tuple(image.tokens for image in images)

    def awaited_image(self, step_tokens: int) -> PlacedImage | None:
        """Return the first image that the next step could reach, and that has no rows yet."""
        near = self._images_in(self.computed, self.computed + step_tokens + 1) if self.pages else []
        return next((image for image in near if image.rows is None), None)

    def image_rows(self, start: int, stop: int) -> dict[int, Floats]:
        """Return the images' rows for positions `start` to `stop`, by their offset from `start`."""
        return {
            position - start: image.rows[position - image.tokens.start]
            for image in self._images_in(start, stop)
            if image.rows is not None
            for position in range(max(start, image.tokens.start), min(stop, image.tokens.stop))
        }

    def drop_image_rows(self, before: int) -> None:
        """Let go of the rows of the images that end at `before` or earlier."""
        for image in self._images:
            if image.tokens.stop <= before:
                image.rows = None

    def _images_in(self, start: int, stop: int) -> list[PlacedImage]:
        return [i for i in self._images if i.tokens.start < stop and start < i.tokens.stop]

    def page_numbers(self, stop: int) -> tuple[int, ...]:
        return tuple(page.number for page in self.pages[: pages_for(stop)])

    @abstractmethod
    def accept(self, logits: Floats) -> None:
        """Take one position's logits. At the last position, append a token or set `done`."""

    def forget_state(self) -> None:
        """Drop the references to pages and slot. The tokens stay, and can be computed again."""
        self.pages: list[Page] = []
        self.slot: Slot | None = None
        self.computed = 0  # Tokens whose state is in `pages` and `slot`.
        self.snapshots_due: list[int] = []
        self.anchors: list[int] = []  # Where a next prompt should resume. The prompt's end is last.

    def fail(self, error: Exception) -> None:
        self.error, self.done = error, True
