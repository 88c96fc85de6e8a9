"""llama.cpp's block types that no kernel of ours runs. The `gguf` package decodes them."""

from dataclasses import dataclass

from bonsai_mlx.formats.matrix import Bytes, Matrix, QuantType
from bonsai_mlx.formats.quantize import nearest

NAMES = {
    3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 10: "Q2_K", 11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K",
    16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S",
    22: "IQ2_S", 23: "IQ4_XS", 29: "IQ1_M", 34: "TQ1_0", 39: "MXFP4",
}  # fmt: skip


@dataclass(frozen=True)
class OtherLayout:
    name: str
    group: int
    block_bytes: int

    @classmethod
    def of(cls, type_id: int) -> "OtherLayout":
        import gguf  # It takes longer to import than a Bonsai model takes to open.

        return cls(NAMES[type_id], *gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(type_id)])

    @property
    def qtype(self) -> QuantType:
        return QuantType.TERNARY if self.name == "TQ1_0" else QuantType.INT8

    def size(self, weights: int) -> int:
        return weights // self.group * self.block_bytes

    def decode(self, raw: Bytes, rows: int) -> Matrix:
        import gguf

        blocks, known_as = raw.reshape(rows, -1), gguf.GGMLQuantizationType[self.name]
        columns = blocks.shape[1] // self.block_bytes * self.group
        return nearest(rows, columns, lambda some: gguf.dequantize(blocks[some], known_as))
