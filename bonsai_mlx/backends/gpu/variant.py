"""The choices that change a GPU's speed and never its bits."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Variant:
    """A choice of kernels and tile sizes. tuning/choices.py lists each setting's other values.

    The defaults are those that counted cycles favour on a Mac.
    """

    int8: bool = False  # Whether to use int8 dot products, which a Mac lacks.
    mma: bool = False  # Whether the matrix unit is NVIDIA's tensor cores.
    tensor: bool = False  # Whether to use an M5's tensor unit.
    tensor_min_tokens: int = 6  # The fewest tokens that go to the tensor unit.
    tensor_tile_tokens: int = 32  # In the tensor unit's widest tile.
    popcount: bool = True  # Whether gemv counts bits for 1-bit and ternary, or multiplies.
    gemv_rows: int = 32  # In a threadgroup.
    gemv_tokens: int = 8  # Up to this many tokens go to gemv, and more to gemm.
    gemm: bool = True  # Whether to use the matrix unit at all, or `dp4a_gemm` in its place.
    gemm_tokens: int = 32  # In gemm's widest tile.
    dense_gemm: bool = True  # Whether many tokens go to dense_gemm, or stay with gemv.
    paired: bool = True  # Whether to put two tokens in each of the matrix unit's elements.
    attention_units: bool = True  # Whether q8 and q4 attention use the units chosen above.
    heads_together: int = 4  # The most heads that share a page's loads in split attention.
    prefill_queries: int = 8  # For each SIMD group of prefill attention in f16.
    replay: bool = True  # Whether short steps are recorded, or built anew each time.
    early_start: bool = True  # Whether the first layer starts before the rest is submitted.
    drain: bool = True  # Whether each step waits for the previous step to let go of the pools.

    @property
    def matrix_unit(self) -> bool:
        """Whether `gemm` means a matrix unit. Otherwise it means tiles of int8 dot products."""
        return self.mma or not self.int8
