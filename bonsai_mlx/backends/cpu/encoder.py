"""The CPU's `EncoderOps`. Each op runs at once in C, on the backend's threads."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bonsai_mlx.backends.cpu import _native
from bonsai_mlx.backends.cpu.memory import Arena, Buffer
from bonsai_mlx.backends.cpu.recorder import (
    OPS,
    QTYPES,
    Op,
    Panels,
    matrix_fields,
    padded,
    quantized_bytes,
)
from bonsai_mlx.backends.encoder import Activation
from bonsai_mlx.backends.state import PAGE
from bonsai_mlx.backends.step import Indexes
from bonsai_mlx.base.arrays import Floats
from bonsai_mlx.formats.matrix import Matrix

_ACTIVATIONS = _native.ACTIVATIONS.split()


class Workspace:
    """The memory for ops' results, which is reused so that an op does not wait on page faults.

    Each result keeps the workspace alive. So the memory goes back to the system between inputs.
    """

    def __init__(self) -> None:
        self._arena = Arena()
        self._spare: dict[int, list[Buffer]] = defaultdict(list)

    def lend(self, size: int) -> Buffer:
        """Return a buffer that serves again once it is dropped. A view of it does not hold it."""
        spare = self._spare[size]
        memory = spare.pop() if spare else self._arena.take(size)
        loan = memory.view()
        weakref.finalize(loan, self._take_back, memory)
        return loan

    def _take_back(self, memory: Buffer) -> None:
        self._spare[len(memory)].append(memory)


@dataclass(frozen=True, eq=False)
class Piece:
    """`count` rows of `width` floats, each padded to whole panels."""

    count: int
    width: int
    buffer: Buffer


class Linear(NamedTuple):
    """A matrix and its bias."""

    panels: Panels
    bias: Piece


class Keys(NamedTuple):
    """Keys and values, in pages. See encoder_head_floats in csrc/ops.h."""

    length: int
    pages: tuple[Buffer, ...]


class Heads(NamedTuple):
    """A piece's queries, with its keys and values."""

    heads: int
    queries: Piece
    keys: Keys


class CpuEncoderOps:
    """See `EncoderOps`. csrc/ops.c describes each op."""

    rows = 4 * PAGE  # Whole pages, so that joining the pieces' keys copies nothing.

    def __init__(
        self, device: "_native.Device", pack: Callable[[Sequence[Matrix]], Panels]
    ) -> None:
        self._device, self._pack = device, pack
        self._workspace: Callable[[], Workspace | None] = lambda: None

    def upload(self, values: Floats) -> Piece:
        count, width = np.atleast_2d(values).shape
        floats = np.zeros((count, padded(width)), np.float32)
        floats[:, :width] = values
        return Piece(count, width, floats.ravel().view(np.uint8))

    def download(self, x: Piece) -> Floats:
        return x.buffer.view(np.float32).reshape(-1, padded(x.width))[: x.count, : x.width].copy()

    def wait(self, x: Piece | Heads) -> None:
        pass

    def weight(self, matrix: Matrix, bias: Floats) -> Linear:
        return Linear(self._pack([matrix]), self.upload(bias))

    def layer_norm(self, x: Piece, gain: Piece, bias: Piece, epsilon: float) -> Piece:
        y = self._result(x.count, x.width)
        op = Op(OPS["LAYER_NORM"], y.buffer, x.buffer, gain.buffer, constants=bias.buffer)
        self._run(op._replace(columns=x.width, epsilon=epsilon), x.count)
        return y

    def linear(
        self,
        x: Piece,
        weight: Linear,
        activation: Activation | None = None,
        *,
        add: Piece | None = None,
    ) -> Piece:
        panels = weight.panels
        source = x.buffer if panels.qtype.dense else self._quantized(x, panels)
        y = self._result(x.count, panels.rows)
        fields: dict[str, Any] = {
            **matrix_fields(panels),
            "constants": weight.bias.buffer,
            "activation": _ACTIVATIONS.index(activation.name if activation else "IDENTITY"),
            "extra": add.buffer if add else None,
        }
        self._run(Op(OPS["MATMUL"], y.buffer, source, **fields), x.count)
        return y

    def split_heads(self, qkv: Piece, heads: int, rope_table: Piece) -> Heads:
        count, width = qkv.count, qkv.width // 3
        queries = self._result(count, width)
        pages = tuple(self._lend(4 * 2 * PAGE * width) for _ in range(0, count, PAGE))
        shape: dict[str, Any] = {"heads": heads, "head_dim": width // heads}
        shape |= {"extra": rope_table.buffer, "rope_dims": rope_table.width}
        op = Op(OPS["SPLIT_HEADS"], queries.buffer, qkv.buffer, **shape)
        self._run(op, count, np.arange(count, dtype=np.int32), pages)
        return Heads(heads, queries, Keys(count, pages))

    def join_keys(self, pieces: Sequence[Heads]) -> Keys:
        pages = tuple(page for piece in pieces for page in piece.keys.pages)
        return Keys(sum(piece.keys.length for piece in pieces), pages)

    def attend(self, piece: Heads, keys: Keys) -> Piece:
        heads, q = piece.heads, piece.queries
        y = self._result(q.count, q.width)
        op = Op(OPS["FULL_ATTEND"], y.buffer, q.buffer, heads=heads, head_dim=q.width // heads)
        self._run(op, q.count, np.full(q.count, keys.length - 1, np.int32), keys.pages)
        return y

    def _quantized(self, x: Piece, panels: Panels) -> Buffer:
        groups = self._lend(quantized_bytes(x.count, x.width))
        op = Op(OPS["QUANTIZE"], groups, x.buffer, qtype=QTYPES[panels.qtype], columns=x.width)
        self._run(op, x.count)
        return groups

    def _result(self, count: int, width: int) -> Piece:
        return Piece(count, width, self._lend(4 * count * padded(width)))

    def _lend(self, size: int) -> Buffer:
        workspace = self._workspace() or Workspace()
        self._workspace = weakref.ref(workspace)
        return workspace.lend(size)

    def _run(
        self, op: Op, count: int, positions: Indexes | None = None, pages: tuple[Buffer, ...] = ()
    ) -> None:
        """Run an op as a step of one sequence, which has no token ids and no outputs."""
        program, zeros = _native.program((op,), count), np.zeros(count, np.int32)
        positions = zeros if positions is None else positions
        _native.run(self._device, program, zeros, positions, zeros, zeros[:0], zeros[:0], pages)
