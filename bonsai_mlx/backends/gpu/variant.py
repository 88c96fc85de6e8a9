"""The choices that change a GPU's speed and never its bits."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Variant:
    """The defaults are those that counted cycles favour on a Mac. choices.py has the others."""

    int8: bool = False  # Whether to use NVIDIA's dot products and tensor cores, as dp4a and mma.
    tensor: bool = False  # Whether to use an M5's tensor unit, as tensor_gemm.
    tensor_min_tokens: int = 6  # The fewest tokens that go to the tensor unit.
    tensor_tile_tokens: int = 32  # In the tensor unit's widest tile.
    popcount: bool = True  # How gemv treats 1-bit and ternary weights; the other way multiplies.
    gemv_rows: int = 32  # In a threadgroup.
    gemv_tokens: int = 8  # Up to this many go to gemv, and more to gemm.
    gemm: bool = True  # Whether to use the matrix unit at all.
    gemm_tokens: int = 32  # In its widest tile.
    paired: bool = True  # Two tokens in each of the matrix unit's elements.
    heads_together: int = 4  # The most that share a page's loads in decode attention.
    prefill_queries: int = 8  # For each SIMD group of prefill attention.
    replay: bool = True  # Whether short steps are recorded, or built anew each time.
    early_start: bool = True  # Whether the first layer starts before the rest is looked at.
    drain: bool = True  # Whether each step waits until the one before has let go of the pools.
