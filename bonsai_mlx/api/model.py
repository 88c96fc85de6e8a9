"""The Python interface: `load`, and the Model that it returns."""

import asyncio
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.api.chat import Chat
from bonsai_mlx.base import display
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.base.checks import check_names
from bonsai_mlx.base.errors import BonsaiError, ClosedError, InputError
from bonsai_mlx.engine.embedding import Embeddings, Text
from bonsai_mlx.engine.engine import Engine
from bonsai_mlx.engine.loading.settings import LoadSettings
from bonsai_mlx.engine.loading.startup import load_engine
from bonsai_mlx.engine.option_declarations import GenerateOptions, LoadOptions
from bonsai_mlx.engine.options import Options, Prompt
from bonsai_mlx.engine.reply import Piece, Reply, final_reply
from bonsai_mlx.engine.scoring import all_logits, score
from bonsai_mlx.hub import DEFAULT_MODEL
from bonsai_mlx.hub.sources import Source
from bonsai_mlx.models.inspection import Trace, Weight, read_weight, trace

# The options that shape a prompt, which are all that `score` takes.
_PROMPT_OPTIONS = (
    "raw", "system", "think", "reasoning_effort", "preserve_thinking", "tools",
    "continue_final_message",
)  # fmt: skip


def load(model: Source = DEFAULT_MODEL, **options: Unpack[LoadOptions]) -> "Model":
    """Load a model by anything that --model takes. Each keyword is the flag of that name."""
    return Model(load_engine(LoadSettings.parse(model, **options)))


class Model:
    """A loaded model, made by `load`. Several threads may use it at once, and share its steps.

    A prompt is a user's message, a list of OpenAI-style messages, or a list of token ids. The
    option `images` puts images before the text of the user's last message.
    """

    def __init__(self, engine: Engine) -> None:
        self._open: Engine | None = engine
        self.config = engine.checkpoint.config
        self.name = engine.checkpoint.name
        self.backend = engine.network.backend.name
        self.context = engine.context
        self.tokenizer = engine.tokenizer

    @property
    def _engine(self) -> Engine:
        if not (engine := self._open):
            raise ClosedError
        return engine

    def close(self) -> None:
        """Free the memory and the threads. Replies under way, and later uses, get an error."""
        engine, self._open = self._open, None
        if engine:
            engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = f"on {self.backend}, context {self.context:,}" if self._open else "(closed)"
        return f"<Model {self.name} {state}>"

    def _repr_html_(self) -> str | None:
        if not self._open:
            return None
        checkpoint = self._engine.checkpoint
        config, weights = checkpoint.config, sum(t.weights for t in checkpoint.tensors.values())
        shape = f"{config.layers} layers, {weights:,} {checkpoint.qtype.label} weights"
        note = f"{self.backend}, context {self.context:,}"
        return display.card(self.name, f"{config.architecture}: {shape}", note)

    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Reply:
        """Return the whole reply to a prompt."""
        return final_reply(self.stream(prompt, **options))

    def stream(
        self, prompt: Prompt, **options: Unpack[GenerateOptions]
    ) -> Generator[Piece, None, None]:
        """Yield a piece for each token. Closing or dropping the generator ends the work."""
        return self._engine.stream(self._engine.generation(prompt, Options.parse(options)))

    async def astream(
        self, prompt: Prompt, **options: Unpack[GenerateOptions]
    ) -> AsyncGenerator[Piece, None]:
        """As `stream`, for asyncio. Cancelling the task, or closing the stream, ends the work."""
        engine, parsed = self._engine, Options.parse(options)
        generation = await asyncio.to_thread(engine.generation, prompt, parsed)
        # The stream gets its own thread, since a long prompt would block the loop's few threads.
        pieces, thread = engine.stream(generation), ThreadPoolExecutor(1)
        try:
            while piece := await asyncio.wrap_future(thread.submit(next, pieces, None)):
                yield piece
        finally:
            generation.fail(BonsaiError("The reply was cancelled."))  # This wakes the thread.
            thread.shutdown(wait=False)

    def generate_many(
        self, prompts: Iterable[Prompt], **options: Unpack[GenerateOptions]
    ) -> list[Reply]:
        """Answer the prompts together. Each reply is what `generate` would give."""
        if isinstance(prompts, str):
            raise InputError("generate_many takes a list of prompts.")
        parsed = Options.parse(options)
        return self._engine.all_replies([self._engine.generation(p, parsed) for p in prompts])

    def chat(
        self, messages: Sequence[Mapping[str, Any]] = (), **options: Unpack[GenerateOptions]
    ) -> Chat:
        """Start a conversation, or resume one. The options apply to each of its replies."""
        return Chat(self._engine, messages, options)

    def render(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> str:
        """Return the text that `generate` would give the model, template and all."""
        return self._engine.prompts.render(prompt, Options.parse(options))

    def score(
        self, prompt: Prompt, continuation: str | Iterable[int], **options: Unpack[GenerateOptions]
    ) -> NDArray[np.float64]:
        """Return the natural log-probability of each token of the continuation.

        A prompt that is text is taken as it is, unless `raw` is false. Messages get the template.
        """
        check_names(options, _PROMPT_OPTIONS)
        plain = Options(raw=isinstance(prompt, str))
        parsed = Options.parse(options).with_defaults(plain)
        ids, _, images = self._engine.prompts.build(prompt, parsed)
        if images:
            raise InputError("score takes no images. Use generate with logprobs.")
        if isinstance(continuation, str):
            continuation = self.tokenizer.encode(continuation)
        return score(self._engine, ids, self._engine.tokenizer.check_ids(continuation))

    def embed(self, texts: str | Iterable[Text], *, dimensions: int | None = None) -> Floats:
        """Return float32 [texts, dimensions], each row of length 1. A lone string gives one row.

        Each text may also be a list of token ids. `dimensions` is the hidden size by default.
        """
        if not isinstance(texts, Iterable):
            raise InputError(f"embed takes a list of texts, not {type(texts).__name__}.")
        made = Embeddings(self._engine, [texts] if isinstance(texts, str) else texts, dimensions)
        return np.fromiter(made.vectors(), np.dtype((np.float32, (made.width,))))

    def logits(self, ids: Iterable[int]) -> Floats:
        """Return float32 [len(ids), vocabulary]. Row i scores what follows ids[i]."""
        return all_logits(self._engine, self._checked(ids))

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Each tensor's name and shape."""
        return {name: tensor.shape for name, tensor in self._engine.checkpoint.tensors.items()}

    def weight(self, name: str) -> Weight:
        """Read one tensor from the model's file."""
        return read_weight(self._engine.checkpoint, name)

    def trace(self, ids: Iterable[int]) -> Trace:
        """Follow a few tokens through the layers."""
        engine, checked = self._engine, self._checked(ids)
        return engine.core.lend_page(partial(trace, engine.checkpoint, engine.network, checked))

    def _checked(self, ids: Iterable[int]) -> list[int]:
        checked = self._engine.tokenizer.check_ids(ids)
        self._engine.check_length(len(checked), room=0)
        return checked
