"""Records a forward pass as a list of ops, so that C can replay it with no Python between them."""

import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bonsai_mlx.backends.arithmetic import RUN
from bonsai_mlx.backends.cpu import _native
from bonsai_mlx.backends.cpu.memory import Buffer, allocate
from bonsai_mlx.backends.protocol import AttentionSpec, DeltaSpec, DeltaWeights
from bonsai_mlx.backends.state import DELTA_HEAD, MAX_PENDING, Precision, Recurrence
from bonsai_mlx.formats.hadamard import Hadamard
from bonsai_mlx.formats.matrix import QuantType

PANEL = _native.PANEL
KINDS = {QuantType[name]: number for number, name in enumerate(_native.KINDS.split())}
OPS = {name: number for number, name in enumerate(_native.OPS.split())}
PARTIALS = 1 << 16  # Pages times heads that threads can share out: 174,000 tokens of the 27B.
_NARROW = 2 * PANEL  # Rows of a dense matrix that threads share by columns instead.


class Op(NamedTuple):
    """The `op` of csrc/ops.h."""

    type: int
    output: Buffer
    input: Buffer | None = None
    weights: Buffer | None = None
    extra: Buffer | None = None
    constants: Buffer | None = None
    kind: int = 0
    rows: int = 0
    columns: int = 0
    heads: int = 0
    kv_heads: int = 0
    head_dim: int = 0
    layer: int = 0
    rotary: int = 0
    block: int = 0
    gated: bool = False
    cyclic: bool = False
    epsilon: float = 0


@dataclass(frozen=True, eq=False)
class Panels:
    qtype: QuantType
    rows: int
    columns: int
    buffer: Buffer
    rotation: Hadamard | None = None


@dataclass(frozen=True, eq=False)
class Rows:
    """A row of `width` values for each token."""

    width: int
    buffer: Buffer


class Scratch(defaultdict[int, list[Buffer]]):
    """Buffers that no recorded op will read again, by size. Passes that take turns share them."""

    def __init__(self) -> None:
        super().__init__(list)


def padded(width: int) -> int:
    return width + -width % PANEL


class Recorder:
    """Nothing recorded depends on the step, so one recording serves steps of any size."""

    def __init__(
        self, capacity: int, precision: Precision = Precision.F16, scratch: Scratch | None = None
    ) -> None:
        self.ops: list[Op] = []
        self.selects = False  # Whether the pass ends with only the step's outputs.
        self._capacity = capacity
        self._kv_kind = KINDS[precision.qtype]
        self._scratch = Scratch() if scratch is None else scratch

    def embed(self, table: Panels) -> Rows:
        x = self._emit("EMBED", table.columns, **_matrix_fields(table))
        if table.rotation:
            signs, block = table.rotation.signs.view(np.uint8), table.rotation.block
            return self._emit("HADAMARD", x.width, x, extra=signs, block=block, columns=x.width)
        return x

    def given(self, width: int) -> Rows:
        return self._emit("GIVEN", width, columns=width)

    def rms_norm(self, x: Rows, gain: Rows, epsilon: float) -> Rows:
        return self._emit("NORM", x.width, x, weights=gain.buffer, columns=x.width, epsilon=epsilon)

    def linear(self, x: Rows, weight: Panels, *, add: Rows | None = None) -> Rows:
        turn: dict[str, Any] = {}
        if rotation := weight.rotation:
            turn = {"weights": rotation.signs.view(np.uint8), "block": rotation.block}
            if weight.qtype.dense or rotation.block > _native.MAX_BLOCK:
                x, turn = self._emit("HADAMARD", x.width, x, columns=x.width, **turn), {}
        if not weight.qtype.dense:
            x = self._emit(
                "QUANTIZE", x.width, x, kind=KINDS[weight.qtype], columns=x.width, **turn
            )
        fields, extra = _matrix_fields(weight), add.buffer if add else None
        if weight.qtype.dense and weight.rows <= _NARROW:
            sums = self._emit("RUNS", padded(weight.rows) * _runs(x.width), x, **fields)
            return self._emit(
                "ADD_RUNS", weight.rows, sums, extra=extra, **fields | {"weights": None}
            )
        return self._emit("MATMUL", weight.rows, x, extra=extra, **fields)

    def attend(self, qkv: Rows, spec: AttentionSpec, gains: tuple[Rows, Rows] | None) -> Rows:
        shape = {"heads": spec.heads, "kv_heads": spec.kv_heads, "head_dim": spec.size}
        shape |= {"rotary": spec.rope_dims, "gated": spec.gated}
        shape |= {"layer": spec.cache, "kind": self._kv_kind, "rows": PARTIALS}
        norms = {"weights": gains[0].buffer, "extra": gains[1].buffer} if gains else {}
        width = spec.heads * spec.size
        queries = self._emit("ROTATE", width, qkv, epsilon=spec.epsilon, **shape, **norms)
        gates = qkv.buffer if spec.gated else None
        partials = self._emit("SURVEY", spec.size, queries, **shape)
        return self._emit("ATTEND", width, queries, weights=partials.buffer, extra=gates, **shape)

    def delta_net(
        self, qkvz: Rows, gates: Rows, spec: DeltaSpec, weights: DeltaWeights[Rows]
    ) -> Rows:
        shape = {"heads": spec.value_heads, "kv_heads": spec.key_heads, "layer": spec.part}
        mixed = self._emit(
            "CONVOLVE",
            padded(Recurrence(1, spec.key_heads, spec.value_heads).row_floats) * (1 + MAX_PENDING),
            qkvz,
            weights=weights.taps.buffer,
            extra=gates.buffer,
            constants=np.concatenate([weights.rates.buffer, weights.biases.buffer]),
            **shape,
        )
        rest = {"weights": weights.gain.buffer, "extra": qkvz.buffer, "epsilon": spec.epsilon}
        width = spec.value_heads * DELTA_HEAD
        return self._emit("RECUR", width, mixed, cyclic=spec.cyclic, **shape, **rest)

    def swiglu(self, x: Rows, gate_up: Panels) -> Rows:
        width = gate_up.rows // 2
        return self._emit("SWIGLU", width, self.linear(x, gate_up), columns=width)

    def select_outputs(self, x: Rows) -> Rows:
        self.selects = True
        return self._emit("SELECT", x.width, x, columns=x.width)

    def _emit(self, op: str, width: int, x: Rows | None = None, **fields: Any) -> Rows:
        size = self._capacity * 4 * padded(width)
        if op == "QUANTIZE":
            size = self._capacity * _runs(width) * _native.QUANTIZED_RUN_BYTES
        elif op == "SURVEY":
            size = PARTIALS * 4 * (width + 16)  # As partial_floats in csrc/ops.h.
        spare = self._scratch[size]
        result = Rows(width, spare.pop() if spare else allocate(size))
        # Once the model drops a result, no later op can read it, and its buffer can serve again.
        weakref.finalize(result, spare.append, result.buffer)
        self.ops.append(Op(OPS[op], result.buffer, x.buffer if x else None, **fields))
        return result


def _runs(columns: int) -> int:
    return -(-columns // RUN)


def _matrix_fields(m: Panels) -> dict[str, Any]:
    return {"weights": m.buffer, "kind": KINDS[m.qtype], "rows": m.rows, "columns": m.columns}
