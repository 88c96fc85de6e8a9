"""The engine: a loaded model, as Python, the commands and the server all drive it."""

from collections import deque
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing

from bonsai_mlx.base.errors import ContextLengthError, InputError
from bonsai_mlx.engine.cache.snapshots import cursor_boundaries, turn_boundaries
from bonsai_mlx.engine.core import EngineCore
from bonsai_mlx.engine.generation import Generation
from bonsai_mlx.engine.options import Options, Prompt
from bonsai_mlx.engine.prompts import PromptBuilder
from bonsai_mlx.engine.reply import Piece, Reply
from bonsai_mlx.engine.scheduler import MAX_RUNNING
from bonsai_mlx.engine.speculative.draft_model import ModelDrafter
from bonsai_mlx.engine.speculative.drafter import DraftCost
from bonsai_mlx.engine.speculative.mtp import MtpDrafter
from bonsai_mlx.engine.speculative.ngram import NgramDrafter
from bonsai_mlx.engine.vision.placement import place
from bonsai_mlx.engine.vision.reader import ImageReader
from bonsai_mlx.models.draft_network import DraftNetwork
from bonsai_mlx.models.loading.checkpoint import Checkpoint
from bonsai_mlx.models.loading.vision import IMAGE_PAD
from bonsai_mlx.text.thinking import THINK, THINK_END
from bonsai_mlx.text.tokenizer import Tokenizer

MAX_UNDELIVERED = 1024  # Generations that `replies` may have started and not yet yielded.


class Engine:
    """Turns prompts into requests, and runs them on the engine core."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        core: EngineCore,
        context: int,
        draft: "Engine | DraftNetwork | bool",
        images: ImageReader,
    ) -> None:
        """`draft` is a draft model's engine, the MTP layer, or whether to draft from n-grams."""
        self.checkpoint, self.core, self.context = checkpoint, core, context
        self.network = core.network
        self.tokenizer = Tokenizer(checkpoint.vocabulary, checkpoint.config.vocabulary)
        self.prompts = PromptBuilder(self.tokenizer, context, images.read)
        self._draft, self._draft_cost = draft, DraftCost()

    def close(self) -> None:
        self.core.close()
        if isinstance(self._draft, Engine):
            self._draft.close()

    def generation(self, prompt: Prompt, options: Options) -> Generation:
        """Make the request for a reply. The prompt and options are checked before it runs."""
        self.check_lm_head()
        ids, spec, images = self.prompts.build(prompt, options)
        pad = self.tokenizer.markers.get(IMAGE_PAD, -1)
        if options.preceding_ids:  # Their images are gone, so their pad tokens go too.
            ids = [t for t in self.tokenizer.check_ids(options.preceding_ids) if t != pad] + ids
        ids, placed = place(ids, images, pad) if images else (ids, [])
        defaults = sampling_defaults(self.checkpoint, self.tokenizer, ids)
        params = options.sampling(defaults, self.tokenizer.size)
        self.check_length(len(ids), room=1)
        backend = self.network.backend.name
        request = Generation(ids, params, spec, self.tokenizer, self.context, backend)
        if markers := self.checkpoint.config.turn_markers:
            known = self.tokenizer.markers
            request.boundaries = turn_boundaries(markers, self.tokenizer, ids)
            request.boundaries += cursor_boundaries(self.tokenizer, ids)
            request.snapshot_tokens = {known[t] for t in markers.before_rewritten if t in known}
        if placed:
            request.set_images(placed)
            # A next prompt may ask something else about the images, after their closing marker.
            request.boundaries.append(placed[-1].tokens.stop + 2)
        draft, cost = self._draft, self._draft_cost
        if isinstance(draft, Engine):
            request.drafter = ModelDrafter(draft.core, draft.context, request.sampler, cost)
        elif isinstance(draft, DraftNetwork):
            request.drafter = MtpDrafter(draft, request, request.sampler, cost)
        elif draft:
            request.drafter = NgramDrafter(pad)
        return request

    def stream(self, generation: Generation) -> Generator[Piece, None, None]:
        """Run a generation, and yield its pieces. Closing the generator cancels the request."""
        try:
            self.core.add(generation)
            while True:
                self.core.run_until(lambda: generation.pieces or generation.error)
                if generation.error and not generation.pieces:
                    raise generation.error
                piece = generation.pieces.popleft()
                yield piece
                if piece.reply:
                    return
        finally:
            self.core.cancel(generation)

    def replies(
        self, generations: Iterable[Generation | Exception]
    ) -> Generator[Reply | Exception, None, None]:
        """Run many generations at once, and yield each reply or error in order.

        An exception among the inputs is passed through in its place.
        """
        waiting, finished = iter(generations), dict[object, Reply]()
        window: deque[Generation | Exception] = deque()  # Started, and not yet yielded.
        running: list[Generation] = []
        try:
            while True:
                while len(running) < MAX_RUNNING and len(window) < MAX_UNDELIVERED:
                    if not (item := next(waiting, None)):
                        break
                    window.append(item)
                    if isinstance(item, Generation):
                        running.append(item)
                        self.core.add(item)
                if not window:
                    return
                if window[0] not in running:
                    first = window.popleft()
                    error = first if isinstance(first, Exception) else first.error
                    yield error or finished.pop(first)
                    continue
                self.core.step()
                for generation in running:
                    while generation.pieces:
                        if reply := generation.pieces.popleft().reply:
                            finished[generation] = reply
                running = [g for g in running if g not in finished and not g.error]
        finally:
            for generation in running:
                self.core.cancel(generation)

    def all_replies(self, generations: Iterable[Generation]) -> list[Reply]:
        """Return the replies in order, or raise the first error."""
        replies = []
        with closing(self.replies(generations)) as outcomes:
            for outcome in outcomes:
                if isinstance(outcome, Exception):
                    raise outcome
                replies.append(outcome)
        return replies

    def check_lm_head(self) -> None:
        if self.checkpoint.headless:
            raise InputError(f"{self.checkpoint.name} has no head, so it can only embed.")

    def check_length(self, tokens: int, room: int) -> None:
        """Refuse a prompt that leaves fewer than `room` tokens of the context."""
        if tokens + room > self.context:
            longest = self.checkpoint.config.context
            remedy = f", or raise --context (up to {longest:,})" if self.context < longest else ""
            raise ContextLengthError(
                f"The prompt has {tokens:,} tokens, but the context holds {self.context:,}"
                f"{', the reply included' if room else ''}. Shorten the prompt{remedy}.",
                options=["context"],
            )


def sampling_defaults(
    checkpoint: Checkpoint, tokenizer: Tokenizer, prompt: Sequence[int]
) -> Mapping[str, float]:
    """Return the model's own sampling settings, which may depend on whether it is thinking.

    The prompt's last <think> or </think> tells, so this works for a pre-rendered prompt too.
    """
    opens = {tokenizer.markers.get(THINK): True, tokenizer.markers.get(THINK_END): False}
    thinking = next((opens[token] for token in reversed(prompt) if token in opens), None)
    name, rotated = f"{checkpoint.name}, {checkpoint.title}", bool(checkpoint.rotations)
    return checkpoint.config.sampling_defaults(checkpoint.sampling, name, rotated, thinking)
