"""The Python interface: `load`, and the Model that it returns."""

from collections import deque
from collections.abc import Generator, Iterable
from typing import Unpack

import numpy as np

from bonsai_mlx.engine.engine import Engine
from bonsai_mlx.engine.options import GenerateOptions, Prompt
from bonsai_mlx.engine.reply import Piece, Reply
from bonsai_mlx.formats.matrix import Floats
from bonsai_mlx.formats.sources import DEFAULT_MODEL, Source, open_checkpoint
from bonsai_mlx.loading import start_engine
from bonsai_mlx.text.tokenizer import Tokenizer


def load(
    model: Source = DEFAULT_MODEL,
    *,
    backend: str = "auto",
    context: int | None = None,
    threads: int | None = None,
    tokenizer: Source | None = None,
    layout: str | None = None,
) -> "Model":
    """Load a GGUF file, a checkpoint folder or "demo". Each keyword is the flag of that name."""
    checkpoint = open_checkpoint(model, tokenizer=tokenizer, layout=layout)
    return Model(start_engine(checkpoint, backend=backend, context=context, threads=threads))


class Model:
    """A loaded model, made by `load`. Several threads may use it at once.

    A prompt is a user's message, a list of OpenAI-style messages, or a list of token ids.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.name = engine.checkpoint.name
        self.backend = engine.network.backend.name
        self.context = engine.context
        self.tokenizer = Tokenizer(engine.codec)

    def __repr__(self) -> str:
        return f"<Model {self.name} on {self.backend}, context {self.context:,}>"

    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Reply:
        (last,) = deque(self.stream(prompt, **options), maxlen=1)
        assert last.reply
        return last.reply

    def stream(
        self, prompt: Prompt, **options: Unpack[GenerateOptions]
    ) -> Generator[Piece, None, None]:
        """Yield a piece for each token. Closing or dropping the generator ends the work."""
        return self._engine.stream(self._engine.generation(prompt, options))

    def logits(self, ids: Iterable[int]) -> Floats:
        """Return float32 [len(ids), vocabulary]. Row i scores what follows ids[i]."""
        checked = self._engine.codec.check_ids(ids)
        self._engine.check_length(len(checked), room=0)
        rows = np.empty((len(checked), len(self.tokenizer)), np.float32)
        if checked:
            self._engine.score(checked, rows.__setitem__)
        return rows
