"""A loaded model, as every front end drives it."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing

from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.base.errors import ContextLengthError, InputError
from bonsai_mlx.engine.cache.turns import boundaries, snapshot_tokens
from bonsai_mlx.engine.core import EngineCore
from bonsai_mlx.engine.generation import Generation
from bonsai_mlx.engine.options import Options, Prompt
from bonsai_mlx.engine.prompts import PromptBuilder
from bonsai_mlx.engine.reply import Piece, Reply
from bonsai_mlx.engine.request import Scoring
from bonsai_mlx.engine.scheduler import MAX_RUNNING
from bonsai_mlx.engine.speculative.draft_model import ModelDrafter
from bonsai_mlx.engine.speculative.drafter import Pace
from bonsai_mlx.engine.speculative.mtp import MtpDrafter
from bonsai_mlx.engine.speculative.ngram import NgramDrafter
from bonsai_mlx.models.loading.checkpoint import Checkpoint
from bonsai_mlx.models.network import DraftNetwork
from bonsai_mlx.text.thinking import THINK, THINK_END
from bonsai_mlx.text.tokenizer import Tokenizer

MAX_UNDELIVERED = 1024  # Outcomes of `replies` that may wait behind a slow one.


class Engine:
    def __init__(
        self,
        checkpoint: Checkpoint,
        core: EngineCore,
        context: int,
        draft: "Engine | DraftNetwork | bool",
    ) -> None:
        """`draft` is a smaller model's engine, its own layer, or whether to look up in the text."""
        self.checkpoint, self.core, self.context = checkpoint, core, context
        self.network = core.network
        self.tokenizer = Tokenizer(checkpoint.vocabulary, checkpoint.config.vocabulary)
        self.prompts = PromptBuilder(self.tokenizer, context)
        self._draft, self._pace = draft, Pace()

    def close(self) -> None:
        self.core.close()
        if isinstance(self._draft, Engine):
            self._draft.close()

    def generation(self, prompt: Prompt, options: Options) -> Generation:
        """Check everything that can be checked before any work is done."""
        self.check_head()
        ids, form = self.prompts.build(prompt, options)
        defaults = sampling_defaults(self.checkpoint, self.tokenizer, ids)
        settings = options.sampling(defaults, self.tokenizer.size)
        self.check_length(len(ids), room=1)
        made = Generation(
            ids, settings, form, self.tokenizer, self.context, self.network.backend.name
        )
        if self.checkpoint.config.state.recurrence:
            made.boundaries, made.snapshot_tokens = (
                boundaries(self.tokenizer, ids),
                snapshot_tokens(self.tokenizer),
            )
        if isinstance(self._draft, Engine):
            made.drafter = ModelDrafter(
                self._draft.core, self._draft.context, made.sampler, self._pace
            )
        elif isinstance(self._draft, DraftNetwork):
            made.drafter = MtpDrafter(self._draft, made, made.sampler, self._pace)
        elif self._draft:
            made.drafter = NgramDrafter()
        return made

    def stream(self, generation: Generation) -> Generator[Piece, None, None]:
        try:
            self.core.add(generation)
            while True:
                self.core.run_until(lambda: generation.pieces or generation.error)
                if generation.error and not generation.pieces:
                    raise generation.error
                yield (piece := generation.pieces.popleft())
                if piece.reply:
                    return
        finally:
            self.core.cancel(generation)

    def replies(
        self, generations: Iterable[Generation | Exception]
    ) -> Generator[Reply | Exception, None, None]:
        """Run many at once, and yield each outcome in order. An exception is its own outcome."""
        waiting, finished = iter(generations), dict[object, Reply]()
        window: deque[Generation | Exception] = deque()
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
        replies = []
        with closing(self.replies(generations)) as outcomes:
            for outcome in outcomes:
                if isinstance(outcome, Exception):
                    raise outcome
                replies.append(outcome)
        return replies

    def score(self, ids: list[int], take: Callable[[int, Floats], None], start: int = 0) -> None:
        """Call `take` with each position from `start` on, and its logits."""
        self.check_head()
        self.check_length(len(ids), room=0)
        self.core.complete(Scoring(ids, take, start))

    def check_head(self) -> None:
        if self.checkpoint.headless:
            raise InputError(f"{self.checkpoint.name} has no head, so it can only embed.")

    def check_length(self, tokens: int, room: int) -> None:
        if tokens + room > self.context:
            longest = self.checkpoint.config.context
            raise ContextLengthError(
                f"The prompt has {tokens:,} tokens, but the context holds {self.context:,}"
                f"{', the reply included' if room else ''}. Shorten the prompt"
                f"{f', or raise --context (up to {longest:,})' if self.context < longest else ''}.",
                options=["context"],
            )


def sampling_defaults(
    checkpoint: Checkpoint, tokenizer: Tokenizer, prompt: Sequence[int]
) -> Mapping[str, float]:
    """Return the model's own sampling settings, which may depend on whether it is thinking.

    The prompt's last reasoning tag shows that, so a prompt rendered elsewhere is sampled alike.
    """
    opens = {tokenizer.markers.get(THINK): True, tokenizer.markers.get(THINK_END): False}
    thinking = next((opens[token] for token in reversed(prompt) if token in opens), None)
    name, rotated = f"{checkpoint.name}, {checkpoint.title}", bool(checkpoint.rotations)
    return checkpoint.config.sampling_defaults(checkpoint.sampling, name, rotated, thinking)
