"""The weights of a MatMulNBits or GatherBlockQuantized node: (code - zero point) * scale."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import onnx

from bonsai_mlx.base.arrays import Bytes, Floats
from bonsai_mlx.formats.matrix import (
    Matrix,
    QuantType,
    Rounding,
    Tensor,
    row_chunks,
    stack,
    unpack_codes,
)
from bonsai_mlx.formats.onnx.graph import NIBBLES, Graph, inputs, int_attributes
from bonsai_mlx.formats.quantize import pack_low_bit, requantize

_LOW_BIT_TYPES = {1: QuantType.BINARY, 2: QuantType.TERNARY}  # By stored bits.


class QuantizedNode:
    """A quantized matrix, which is read as the smallest of our quant types that suits it.

    Codes of 1 or 2 bits that are really 1-bit or ternary weights stay so. Other codes are kept as
    they are if Q4_0 or Q8_0 can hold them, and else the weights are rounded to Q8_0.
    """

    def __init__(self, graph: Graph, node: onnx.NodeProto, width: int) -> None:
        """Check the node. A gather does not say where its rows' padding starts, so `width` does."""
        self._graph, names, attributes = graph, inputs(node), int_attributes(node)
        # The inputs are two of data, then scales, zero points, g_idx and a bias.
        if names[4] or names[5] or attributes.get("weight_prepacked"):
            raise graph.unsupported(f"{node.name} has g_idx, a bias or prepacked weights")
        if attributes.get("gather_axis") or attributes.get("quantize_axis", 1) not in (1, -1):
            raise graph.unsupported(f"{node.name} has blocks down its columns")
        self._scales, self._zeros = names[2:4]
        self._codes = codes_name(graph, node)
        codes, scale_count = graph.array(self._codes), graph.array(self._scales).size
        self._type = graph.initializers[self._codes].data_type

        self._block = block = attributes.get("block_size", 128)
        self._rows = rows = attributes.get("N", graph.initializers[self._codes].dims[0])
        padded = scale_count // max(rows, 1) * block
        unpadded = width if 0 < padded - width < block else padded
        self._columns = columns = attributes.get("K", unpadded)
        if min(rows, columns, block) < 1 or scale_count != rows * -(-columns // block):
            raise graph.damaged(f"the scales of {node.name} do not fit its shape")
        if block % 8 or self._columns % 8:
            raise graph.unsupported(f"{node.name} has rows of {columns:,} in blocks of {block:,}")
        # An export may store fewer bits than it declares, and widen the codes as the graph runs.
        self._declared_bits = attributes.get("bits", 4)
        bits = 8 * codes.size / rows / (self._columns if self._type in NIBBLES else padded)
        if (
            codes.dtype != np.uint8
            or bits not in (1, 2, 4, 8)
            or self._declared_bits not in (2, 4, 8)
        ):
            raise graph.unsupported(f"{node.name} has {bits:g}-bit weights")
        self._bits, self._blocks = int(bits), padded // block
        if self._bits == 1 and (self._columns % block or self._type in NIBBLES):
            raise graph.unsupported(f"{self._codes} has padded rows of 1-bit weights")
        self._keeps_codes_as = self._exact_qtype()  # This also checks the zero points' size.
        arrays = (graph.array(name) for name in (self._codes, self._scales, self._zeros) if name)
        self._row_size = sum(array.nbytes for array in arrays) / rows

    def tensor(self, rows: slice) -> Tensor:
        """Some rows of the matrix, which may be one part of a fused matrix."""
        shape, layout = (len(range(self._rows)[rows]), self._columns), f"ONNX {self._bits}-bit"
        rounded = QuantType.F32 if self._columns % QuantType.INT8.group else QuantType.INT8
        qtype = _LOW_BIT_TYPES.get(self._bits) or self._keeps_codes_as or rounded
        read, size = partial(self._read, rows), round(self._row_size * shape[0])
        return Tensor(shape, qtype, layout, read, approximated=True, stored_size=size)

    def _exact_qtype(self) -> QuantType | None:
        """The smallest quant type that holds every code less its zero point, if any does."""
        zeros, group = self._zero_points(), QuantType.INT8.group
        if self._block % group or self._columns % group or (zeros != np.rint(zeros)).any():
            return None
        code_count = 2 ** (self._declared_bits if self._bits == 1 else self._bits)
        reach = max(zeros.max(), code_count - zeros.min())
        qtypes = QuantType.INT4, QuantType.INT8
        return next((qtype for qtype in qtypes if reach <= 2 ** (qtype.bits - 1)), None)

    def _read(self, rows: slice) -> Matrix:
        codes = self._graph.array(self._codes).reshape(self._rows, -1)[rows]
        scales = self._graph.floats(self._scales).floats().reshape(self._rows, -1)[rows]
        zeros, chunks = self._zero_points()[rows], list(row_chunks(len(codes), self._columns))

        def values(chunk: slice) -> Floats:
            weights = self._centered(codes[chunk], zeros[chunk])
            with np.errstate(all="ignore"):  # The Checkpoint refuses what is not finite.
                return np.multiply(weights, self._spread(scales[chunk], 1), out=weights)

        if self._bits <= 2 and (low_bit := pack_low_bit(Matrix.dense(values(c)) for c in chunks)):
            return low_bit.matrix
        if qtype := self._keeps_codes_as:
            return stack([self._repack(qtype, codes[c], zeros[c], scales[c]) for c in chunks])
        return requantize(len(codes), self._columns, values)

    def _repack(self, qtype: QuantType, codes: Bytes, zeros: Floats, scales: Floats) -> Matrix:
        """Pack the same integers as `qtype`. Only the scales are rounded, to float16."""
        centered = self._centered(codes, zeros)
        squares = np.square(centered).reshape(len(centered), -1, qtype.group).sum(axis=-1)
        exact = self._spread(scales, qtype.group).astype(np.float64)
        with np.errstate(all="ignore"):
            halves = exact.astype(np.float16)
            change, total = (squares * (exact - halves) ** 2).sum(), (squares * exact**2).sum()
        packed = Matrix.pack(qtype, centered.astype(np.int8), halves)
        return replace(packed, rounding=Rounding(float(change), float(total)))

    def _centered(self, codes: Bytes, zeros: Floats) -> Floats:
        """Each code less its zero point, [rows, columns]."""
        values = self._unpack(codes, self._bits)[:, : self._columns]
        if self._bits == 1:  # A bit widens to the code just below or just above the middle code.
            values *= 2
            zeros = zeros - (2 ** (self._declared_bits - 1) - 1)
        return np.subtract(values, self._spread(zeros, 1), out=values)

    def _spread(self, per_block: Floats, group: int) -> Floats:
        """Give a block's value to each group of weights in it."""
        return per_block.repeat(self._block // group, axis=1)[:, : self._columns // group]

    def _unpack(self, data: Bytes, bits: int) -> Floats:
        """Unpack codes or zero points. Signed nibbles are shifted up by 8, in both alike."""
        data = data ^ np.uint8(0x88) if self._type == onnx.TensorProto.INT4 else data
        return (data if bits == 8 else unpack_codes(data, bits)).astype(np.float32)

    def _zero_points(self) -> Floats:
        bits, shape = self._declared_bits, (self._rows, self._blocks)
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
    """The initializer that holds a node's codes.

    The node's input is often computed, from an initializer that is named after the scales, or
    through a Reshape.
    """
    name, scales = inputs(node)[1 if node.op_type == "MatMulNBits" else 0], inputs(node)[2]
    for candidate in (name, scales.replace("_weight_scales", "_weight_quant")):
        if candidate in graph.initializers and candidate != scales:
            return candidate
    return graph.source(name)
