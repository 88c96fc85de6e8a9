"""A model's weights on a backend: spans and token ids go in, and logits come out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bonsai_mlx.backends.protocol import Backend, Launch
from bonsai_mlx.backends.state import Precision
from bonsai_mlx.backends.step import Span, Step
from bonsai_mlx.base.errors import ModelError
from bonsai_mlx.formats.matrix import Floats, Matrix
from bonsai_mlx.formats.quantize import recognize
from bonsai_mlx.models.checkpoint import Checkpoint
from bonsai_mlx.models.rope import Rope


@dataclass
class _Loader:
    checkpoint: Checkpoint
    backend: Backend[Any, Any, Any]

    def matrix(self, *names: str) -> Any:
        rotations = {self.checkpoint.rotations.get(name) for name in names}
        if len(rotations) > 1:
            raise ModelError(
                f"{self.checkpoint.path}: {' and '.join(names)} are rotated in different ways, "
                "which is not supported."
            )
        return self.backend.matrix([self._packed(name) for name in names], *rotations - {None})

    def halves(self, name: str) -> tuple[Any, Any]:
        whole = self._packed(name)
        if name in self.checkpoint.rotations or whole.data.shape[1] % 2:
            raise ModelError(
                f"{self.checkpoint.path}: {name} cannot be cut in two as it is stored."
            )
        parts = zip(np.hsplit(whole.data, 2), np.hsplit(whole.scales, 2), strict=True)
        left, right = (self.backend.matrix([Matrix(whole.kind, *part)]) for part in parts)
        return left, right

    def vector(self, name: str) -> Any:
        return self.backend.vector(self.checkpoint.vector(name))

    def _packed(self, name: str) -> Matrix:
        """Floats that are really 1-bit or ternary are packed on the way."""
        stored = self.checkpoint.matrix(name)
        return found.matrix if (found := recognize(stored)) else stored


class Network:
    def __init__(self, checkpoint: Checkpoint, backend: Backend[Any, Any, Any]) -> None:
        self.config = checkpoint.config
        self.backend = backend
        self.rope = Rope(checkpoint.config)
        self.model = checkpoint.config.load(_Loader(checkpoint, backend))
        self._ahead: tuple[tuple[Span, ...], Launch] | None = None

    def run(self, spans: Sequence[Span], ids: Sequence[int], then: Sequence[Span] = ()) -> Floats:
        return self.start(spans, ids, then)()

    def start(
        self, spans: Sequence[Span], ids: Sequence[int], then: Sequence[Span]
    ) -> Callable[[], Floats]:
        """Return a function that waits for the logits that the spans ask for.

        `then` is a guess at the next call's spans. It is prepared while a GPU is busy with this
        step, and costs nothing if it is wrong.
        """
        wait = self._prepared(spans)(np.array(ids, np.int32))
        if then and self.backend.asynchronous:
            self._ahead = tuple(then), self._prepared(then)
        return wait

    def warm_up(self, precision: Precision) -> None:
        """Have a GPU load its prefill and decode kernels now, so that no reply waits on them."""
        self.run([Span(0, 32, 1, (0,), precision)], [0] * 32)
        self.run([Span(32, 33, 1, (0,), precision)], [0])
        self.free_page(precision, 0)

    def copy_page(self, precision: Precision, source: int, target: int) -> None:
        self._ahead = None
        self.backend.copy_page(precision, source, target)

    def free_page(self, precision: Precision, page: int) -> None:
        self._ahead = None
        self.backend.free_page(precision, page)

    def free_pages(self) -> None:
        self._ahead = None
        self.backend.free_pages()

    def _prepared(self, spans: Sequence[Span]) -> Launch:
        ahead, self._ahead = self._ahead, None
        if ahead and ahead[0] == tuple(spans):
            return ahead[1]
        del ahead  # It holds on to the KV pools, which may be about to grow.
        return self.backend.prepare(Step.of(spans, self.rope), self.model.forward)
