"""A loaded model, as every front end drives it."""

from collections.abc import Callable, Generator, Mapping
from typing import Any

from bonsai_mlx.engine import sampling
from bonsai_mlx.engine.generation import Generation
from bonsai_mlx.engine.options import GenerateOptions, Prompt, given_options
from bonsai_mlx.engine.prompts import PromptBuilder
from bonsai_mlx.engine.reply import Piece
from bonsai_mlx.engine.request import Scoring
from bonsai_mlx.engine.sampling import check_switch
from bonsai_mlx.engine.scheduler import Scheduler
from bonsai_mlx.errors import ContextLengthError
from bonsai_mlx.formats.checkpoint import Checkpoint
from bonsai_mlx.formats.matrix import Floats
from bonsai_mlx.model.network import Network
from bonsai_mlx.text.tokenizer import Codec


class Engine:
    def __init__(self, checkpoint: Checkpoint, network: Network, context: int) -> None:
        self.checkpoint, self.network, self.context = checkpoint, network, context
        self.codec = Codec(checkpoint.vocabulary, checkpoint.config.vocabulary)
        self.prompts = PromptBuilder(self.codec)
        self.scheduler = Scheduler(network)

    def generation(self, prompt: Prompt, options: Mapping[str, Any]) -> Generation:
        """Check everything that can be checked before any work is done."""
        given = given_options(options, GenerateOptions)
        settings = sampling.resolve(given, self.checkpoint.sampling, self.codec.size)
        ids, parser = self.prompts.build(prompt, given, settings.stop)
        self.check_length(len(ids), room=1)
        return Generation(
            ids,
            settings,
            parser,
            self.codec,
            context=self.context,
            backend=self.network.backend.name,
            fingerprint=check_switch("fingerprint", given.get("fingerprint", False)),
        )

    def stream(self, generation: Generation) -> Generator[Piece, None, None]:
        try:
            while generation.pieces or not generation.done:
                self.scheduler.run(generation, until=lambda: generation.pieces)
                yield generation.pieces.popleft()
        finally:
            generation.done = True

    def score(self, ids: list[int], take: Callable[[int, Floats], None], first: int = 0) -> None:
        """Call `take` with each position from `first` on, and its logits."""
        self.check_length(len(ids), room=0)
        request = Scoring(ids, first, take)
        try:
            self.scheduler.run(request, until=lambda: False)
        finally:
            request.done = True

    def check_length(self, tokens: int, room: int) -> None:
        if tokens + room > self.context:
            longest = self.checkpoint.config.context
            raise ContextLengthError(
                f"The prompt has {tokens:,} tokens, but the context holds {self.context:,}"
                f"{', the reply included' if room else ''}. Shorten the prompt"
                f"{f', or raise --context (up to {longest:,})' if self.context < longest else ''}."
            )
