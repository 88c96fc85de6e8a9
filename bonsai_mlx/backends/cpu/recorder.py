"""Records a forward pass as a list of ops, so that C can replay it with no Python between them."""

import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bonsai_mlx.backends.arithmetic import RUN, head_rotation
from bonsai_mlx.backends.cpu import _native
from bonsai_mlx.backends.cpu.memory import Buffer, allocate
from bonsai_mlx.backends.protocol import AttentionSpec, DeltaSpec, DeltaWeights
from bonsai_mlx.backends.state import DELTA_HEAD, MAX_PENDING, Precision, Recurrence
from bonsai_mlx.formats.hadamard import Hadamard
from bonsai_mlx.formats.matrix import QuantType

PANEL = _native.PANEL
QTYPES = {QuantType[name]: number for number, name in enumerate(_native.QTYPES.split())}
OPS = {name: number for number, name in enumerate(_native.OPS.split())}
PARTIALS = 1 << 16  # Split attention's room, in pages times heads: 174,000 tokens of the 27B.
_NARROW = 2 * PANEL  # Threads split a dense matrix of up to this many rows by its columns.

# Buffers that no recorded op will read again, by size. Passes that never run at once share them.
Scratch = dict[int, list[Buffer]]


class Op(NamedTuple):
    """The `op` of csrc/ops.h."""

    type: int
    output: NDArray[Any]
    input: NDArray[Any] | None = None
    weights: Buffer | None = None
    extra: NDArray[Any] | None = None
    constants: Buffer | None = None
    qtype: int = 0
    rows: int = 0
    columns: int = 0
    heads: int = 0
    kv_heads: int = 0
    head_dim: int = 0
    layer: int = 0
    rope_dims: int = 0
    block: int = 0
    kv_bits: int = 0
    gated: bool = False
    cyclic: bool = False
    activation: int = 0
    epsilon: float = 0


@dataclass(frozen=True, eq=False)
class Panels:
    """A matrix in the kernels' layout; see csrc/kernels/matmul/panels.h."""

    qtype: QuantType
    rows: int
    columns: int
    buffer: Buffer
    rotation: Hadamard | None = None


@dataclass(frozen=True, eq=False)
class Rows:
    """An op's result, with a row of `width` values for each token. Also a norm's gain."""

    width: int
    buffer: Buffer


def padded(width: int) -> int:
    """Round a width up to whole panels."""
    return width + -width % PANEL


class Recorder:
    """The `Ops` that appends to `ops` and computes nothing. csrc/ops.c describes each op.

    Nothing recorded depends on the step, so one recording serves any step of up to `capacity`
    tokens.
    """

    def __init__(
        self, capacity: int, precision: Precision = Precision.F16, scratch: Scratch | None = None
    ) -> None:
        self.ops: list[Op] = []
        self.selects = False  # Whether the pass ends with only the step's outputs.
        self.precision = precision
        self._capacity = capacity
        self._scratch = {} if scratch is None else scratch

    def embed(self, table: Panels) -> Rows:
        x = self._emit("EMBED", table.columns, **matrix_fields(table))
        if table.rotation:
            signs, block = table.rotation.signs.view(np.uint8), table.rotation.block
            return self._emit("HADAMARD", x.width, x, extra=signs, block=block, columns=x.width)
        return x

    def given(self, width: int) -> Rows:
        return self._emit("GIVEN", width, columns=width)

    def rms_norm(self, x: Rows, gain: Rows, epsilon: float) -> Rows:
        return self._emit("NORM", x.width, x, weights=gain.buffer, columns=x.width, epsilon=epsilon)

    def linear(self, x: Rows, weight: Panels, *, add: Rows | None = None) -> Rows:
        fused: dict[str, Any] = {}  # A Hadamard rotation that the quantizer does on its way.
        if rotation := weight.rotation:
            rotate = {"weights": rotation.signs.view(np.uint8), "block": rotation.block}
            if weight.qtype.dense or rotation.block > _native.MAX_BLOCK:
                x = self._emit("HADAMARD", x.width, x, columns=x.width, **rotate)
            else:
                fused = rotate
        if not weight.qtype.dense:
            qtype = QTYPES[weight.qtype]
            x = self._emit("QUANTIZE", x.width, x, qtype=qtype, columns=x.width, **fused)
        fields, extra = matrix_fields(weight), add.buffer if add else None
        if weight.qtype.dense and weight.rows <= _NARROW:
            sums = self._emit("RUNS", padded(weight.rows) * run_count(x.width), x, **fields)
            del fields["weights"]
            return self._emit("ADD_RUNS", weight.rows, sums, extra=extra, **fields)
        return self._emit("MATMUL", weight.rows, x, extra=extra, **fields)

    def attend(self, qkv: Rows, spec: AttentionSpec, gains: tuple[Rows, Rows] | None) -> Rows:
        shape: dict[str, Any] = {
            "heads": spec.heads,
            "kv_heads": spec.kv_heads,
            "head_dim": spec.size,
        }
        shape |= {"rope_dims": spec.rope_dims, "gated": spec.gated}
        shape |= {"layer": spec.cache, "kv_bits": self.precision.bits, "rows": PARTIALS}
        if self.precision.quantized:
            shape["constants"] = head_rotation(spec.size).signs.view(np.uint8)
        norms = {"weights": gains[0].buffer, "extra": gains[1].buffer} if gains else {}
        width = spec.heads * spec.size
        queries = self._emit("ROPE", width, qkv, epsilon=spec.epsilon, **shape, **norms)
        gates = qkv.buffer if spec.gated else None
        partials = self._emit("SPLIT_ATTEND", spec.size, queries, **shape)
        return self._emit("ATTEND", width, queries, weights=partials.buffer, extra=gates, **shape)

    def delta_net(
        self, qkvz: Rows, gates: Rows, spec: DeltaSpec, weights: DeltaWeights[Rows]
    ) -> Rows:
        shape = {"heads": spec.value_heads, "kv_heads": spec.key_heads, "layer": spec.part}
        row = padded(Recurrence(1, spec.key_heads, spec.value_heads).row_floats)
        constants = np.concatenate([weights.rates.buffer, weights.biases.buffer])
        inputs = {"weights": weights.taps.buffer, "extra": gates.buffer, "constants": constants}
        # Each token may start a span, and so bring replayed rows with it.
        mixed = self._emit("CONVOLVE", row * (1 + MAX_PENDING), qkvz, **inputs, **shape)
        rest = {"weights": weights.gain.buffer, "extra": qkvz.buffer, "epsilon": spec.epsilon}
        width = spec.value_heads * DELTA_HEAD
        return self._emit("DELTA_RULE", width, mixed, cyclic=spec.cyclic, **shape, **rest)

    def swiglu(self, x: Rows, gate_up: Panels) -> Rows:
        width = gate_up.rows // 2
        return self._emit("SWIGLU", width, self.linear(x, gate_up), columns=width)

    def select_outputs(self, x: Rows) -> Rows:
        self.selects = True
        return self._emit("SELECT", x.width, x, columns=x.width)

    def _emit(self, op: str, width: int, x: Rows | None = None, **fields: Any) -> Rows:
        """Append an op whose input is `x`, and return its result."""
        size = self._capacity * 4 * padded(width)
        if op == "QUANTIZE":
            size = quantized_bytes(self._capacity, width)
        elif op == "SPLIT_ATTEND":
            size = PARTIALS * 4 * (width + 16)  # As partial_floats in csrc/ops.h.
        spare = self._scratch.setdefault(size, [])
        result = Rows(width, spare.pop() if spare else allocate(size))
        # Once the model drops a result, no later op can read it, and its buffer can serve again.
        weakref.finalize(result, spare.append, result.buffer)
        self.ops.append(Op(OPS[op], result.buffer, x.buffer if x else None, **fields))
        return result


def run_count(columns: int) -> int:
    """How many runs a row of this many columns has."""
    return -(-columns // RUN)


def quantized_bytes(tokens: int, columns: int) -> int:
    """The size of a quantize op's result."""
    return tokens * run_count(columns) * _native.QUANTIZED_RUN_BYTES


def matrix_fields(m: Panels) -> dict[str, Any]:
    return {"weights": m.buffer, "qtype": QTYPES[m.qtype], "rows": m.rows, "columns": m.columns}
