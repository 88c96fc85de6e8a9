"""The weights of a MatMulNBits or GatherBlockQuantized node: (code - zero point) * scale."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import onnx

from bonsai_mlx.formats.matrix import (
    Bytes,
    Floats,
    Matrix,
    QuantType,
    Rounding,
    row_runs,
    stack,
    unpack_codes,
)
from bonsai_mlx.formats.onnx.graph import NIBBLES, Graph, inputs, integers
from bonsai_mlx.formats.packed import Packed
from bonsai_mlx.formats.quantize import nearest
from bonsai_mlx.formats.tensor import Tensor

_UNROUNDED_KINDS = {1: QuantType.BINARY, 2: QuantType.TERNARY, 4: QuantType.F32}  # By stored bits.


class PackedNode:
    def __init__(self, graph: Graph, node: onnx.NodeProto, width: int) -> None:
        """A gather does not say where its rows' padding starts, so `width` does."""
        self._graph, names, attributes = graph, inputs(node), integers(node)
        if names[4] or names[5] or attributes.get("weight_prepacked"):
            raise graph.unsupported(f"{node.name} has g_idx, a bias or prepacked weights")
        if attributes.get("gather_axis") or attributes.get("quantize_axis", 1) not in (1, -1):
            raise graph.unsupported(f"{node.name} has blocks down its columns")
        self._scales, self._zeros = names[2:4]
        self._codes = codes_name(graph, node)
        codes, scale_count = graph.array(self._codes), graph.array(self._scales).size
        self._type = graph.stored[self._codes].data_type

        self._block = block = attributes.get("block_size", 128)
        self._rows = rows = attributes.get("N", graph.stored[self._codes].dims[0])
        padded = scale_count // max(rows, 1) * block
        self._columns = attributes.get("K", width if 0 < padded - width < block else padded)
        if min(rows, self._columns, block) < 1 or scale_count != rows * -(-self._columns // block):
            raise graph.damaged(f"the scales of {node.name} do not fit its shape")
        if block % 8 or self._columns % 8:
            raise graph.unsupported(
                f"{node.name} has rows of {self._columns:,} in blocks of {block:,}"
            )
        # Exports say 2 or 4 bits for what they store in fewer, and widen it as the graph runs.
        self._said_bits = attributes.get("bits", 4)
        bits = 8 * codes.size / rows / (self._columns if self._type in NIBBLES else padded)
        if codes.dtype != np.uint8 or bits not in (1, 2, 4, 8) or self._said_bits not in (2, 4, 8):
            raise graph.unsupported(f"{node.name} has {bits:g}-bit weights")
        self._bits, self._blocks = int(bits), padded // block
        self._zero_points()  # A wrong size is refused now, and not half way through loading.
        arrays = (graph.array(name) for name in (self._codes, self._scales, self._zeros) if name)
        self._row_size = sum(array.nbytes for array in arrays) / rows

    def tensor(self, rows: slice, *, unrounded: bool) -> Tensor:
        """With `unrounded`, weights of up to 4 bits that are not 1-bit or ternary become F32."""
        shape, layout = (len(range(self._rows)[rows]), self._columns), f"ONNX {self._bits}-bit"
        whole_blocks = self._columns % self._block == 0 and self._type not in NIBBLES
        if self._bits == 1 and not whole_blocks:
            raise self._graph.unsupported(f"{self._codes} has padded rows of 1-bit weights")
        if self._bits == 1 or (unrounded and whole_blocks and self._bits <= 4):
            qtype = _UNROUNDED_KINDS[self._bits]
            return Tensor(shape, qtype, layout, partial(self._unrounded, rows))
        if holder := self._holder():
            scales = self._scale_values()[rows]
            with np.errstate(all="ignore"):
                rounds = bool((scales.astype(np.float16) != scales).any())
            qtype, read = holder, partial(self._with_its_codes, rows, holder)
        else:
            rounds = self._columns % QuantType.INT8.group == 0
            qtype, read = QuantType.INT8 if rounds else QuantType.F32, partial(self._nearest, rows)
        size = round(self._row_size * shape[0])
        return Tensor(shape, qtype, layout, read, approximated=rounds, stored_size=size)

    def _holder(self) -> QuantType | None:
        """The smallest of our types that holds every code less its zero point."""
        zeros, group = self._zero_points(), QuantType.INT8.group
        if self._block % group or self._columns % group or (zeros != np.rint(zeros)).any():
            return None
        reach = max(zeros.max(), 2**self._bits - zeros.min())
        return next(
            (k for k in (QuantType.INT4, QuantType.INT8) if reach <= 2 ** (k.bits - 1)), None
        )

    def _unrounded(self, rows: slice) -> Matrix:
        scales, zeros = self._scale_values()[rows], self._zero_points()[rows]
        with np.errstate(all="ignore"):
            if self._bits == 1:  # A bit widens to the code just below or just above the middle one.
                steps, offsets = 2 * scales, (2 ** (self._said_bits - 1) - 1 - zeros) * scales
            else:
                steps, offsets = scales, -zeros * scales
        return Packed(self._bits, self._code_bytes()[rows], steps, offsets).unrounded()

    def _with_its_codes(self, rows: slice, qtype: QuantType) -> Matrix:
        """Only the scales change, to float16."""
        data, zeros = self._code_bytes()[rows], self._zero_points()[rows]
        scales, parts = self._scale_values()[rows], []
        for run in row_runs(len(data), self._columns):
            centred = self._centred(data[run], zeros[run])
            squares = np.square(centred).reshape(len(centred), -1, qtype.group).sum(axis=-1)
            exact = self._spread(scales[run], qtype.group).astype(np.float64)
            with np.errstate(all="ignore"):  # The Checkpoint refuses what is not finite.
                halves = exact.astype(np.float16)
                sums = (float((squares * part**2).sum()) for part in (exact - halves, exact))
                rounding = Rounding(*sums)
            packed = Matrix.pack(qtype, centred.astype(np.int8), halves)
            parts.append(replace(packed, rounding=rounding))
        return stack(parts)

    def _nearest(self, rows: slice) -> Matrix:
        data, zeros = self._code_bytes()[rows], self._zero_points()[rows]
        scales = self._scale_values()[rows]

        def values(run: slice) -> Floats:
            return self._centred(data[run], zeros[run]) * self._spread(scales[run], 1)

        return nearest(len(data), self._columns, values)

    def _centred(self, data: Bytes, zeros: Floats) -> Floats:
        return self._unpack(data, self._bits)[:, : self._columns] - self._spread(zeros, 1)

    def _spread(self, per_block: Floats, group: int) -> Floats:
        """Give a block's value to each group of weights in it."""
        return per_block.repeat(self._block // group, axis=1)[:, : self._columns // group]

    def _unpack(self, data: Bytes, bits: int) -> Floats:
        """Signed nibbles are shifted up by 8, codes and zero points alike."""
        data = data ^ np.uint8(0x88) if self._type == onnx.TensorProto.INT4 else data
        return (data if bits == 8 else unpack_codes(data, bits)).astype(np.float32)

    def _code_bytes(self) -> Bytes:
        return self._graph.array(self._codes).reshape(self._rows, -1)

    def _scale_values(self) -> Floats:
        return self._graph.floats(self._scales).floats().reshape(self._rows, -1)

    def _zero_points(self) -> Floats:
        bits, shape = self._said_bits, (self._rows, self._blocks)
        if not self._zeros:
            middle = 0 if self._type == onnx.TensorProto.UINT4 else 2 ** (bits - 1)
            return np.full(shape, middle, np.float32)
        stored, count = self._graph.array(self._zeros), math.prod(shape)
        if stored.dtype != np.uint8:
            if stored.size == count:
                return self._graph.floats(self._zeros).floats().reshape(shape)
        elif self._type in NIBBLES:
            if stored.size == -(-count // 2):
                return self._unpack(stored.ravel(), 4)[:count].reshape(shape)
        elif stored.size == self._rows * -(-self._blocks * bits // 8):  # Rows are whole bytes.
            return self._unpack(stored.reshape(self._rows, -1), bits)[:, : self._blocks]
        raise self._graph.damaged(f"the zero points {self._zeros} have the wrong size")


def codes_name(graph: Graph, node: onnx.NodeProto) -> str:
    """Codes are often computed, from a tensor named after the scales or through a Reshape."""
    name, scales = inputs(node)[node.op_type == "MatMulNBits"], inputs(node)[2]
    for candidate in (name, scales.replace("_weight_scales", "_weight_quant")):
        if candidate in graph.stored and candidate != scales:
            return candidate
    return graph.source(name)
