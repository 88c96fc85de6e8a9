"""MLX's packed matrices: X.weight holds the codes, beside X.scales and X.biases."""

from collections.abc import Mapping

import numpy as np

from bonsai_mlx.errors import ModelError
from bonsai_mlx.formats.affine import from_affine
from bonsai_mlx.formats.checkpoint import Tensor
from bonsai_mlx.formats.fields import Fields
from bonsai_mlx.formats.matrix import Kind, Matrix, has_code_three
from bonsai_mlx.formats.safetensors import Entry


def packed_tensor(module: str, entries: Mapping[str, Entry], settings: Fields) -> Tensor:
    general = settings.section(
        "quantization" if "quantization" in settings.values else "quantization_config"
    )
    own = general.section(module) if isinstance(general.values.get(module), dict) else general
    bits, group = (own.get(key, int, general.find(key, int)) for key in ("bits", "group_size"))
    mode = own.get("mode", str, "affine")
    if mode != "affine" or bits not in (1, 2):
        raise ModelError(
            f"{settings.source.parent}: {module} is MLX {bits}-bit {mode}, which is not supported. "
            "Use a 1-bit or 2-bit pack, or the original checkpoint with --quant q4_0 or q8_0."
        )

    words = entries[f"{module}.weight"]
    shape = (words.shape[0], words.shape[-1] * 32 // bits)
    sides = [entries.get(f"{module}.{name}") for name in ("scales", "biases")]
    sound = [
        s for s in sides if s and s.dtype != "U32" and (s.shape[0], s.shape[-1] * group) == shape
    ]
    if len(sound) != 2 or any(len(entry.shape) != 2 for entry in (words, *sound)):
        raise ModelError(
            f"{words.path} is damaged: the scales or biases of {module} do not fit it."
        )
    kind = Kind.BINARY if bits == 1 else Kind.TERNARY

    def read() -> Matrix:
        codes = words.read().view(np.uint8)
        scales, biases = (Matrix.dense(side.read()).floats() for side in sound)
        with np.errstate(all="ignore"):
            halves = (-biases).astype(np.float16)
            symmetric = np.array_equal(scales, halves * np.float32(2 // bits)) and np.array_equal(
                -biases, halves
            )
        if group == kind.group and symmetric:  # The bytes are then a GGUF's own.
            matrix = Matrix(kind, codes.reshape(*scales.shape, -1), halves)
            if bits == 1 or not any(has_code_three(chunk.data) for chunk in matrix.chunks()):
                return matrix
        return from_affine(codes, bits, scales, biases)

    return Tensor(shape, kind, f"MLX {bits}-bit", read)
