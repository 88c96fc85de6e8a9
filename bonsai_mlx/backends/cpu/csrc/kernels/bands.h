// Bands, and the inner loop of a large float product.
//
// A band is a few vectors side by side. BAND_ROWS bands of sums fill three quarters of the
// registers.
#pragma once

enum { BAND_ROWS = 6, BAND_VECTORS = REGISTERS / 8, BAND = BAND_VECTORS * LANES };

typedef vfloat band[BAND_VECTORS];

// The side of a product whose values go to every lane: value i of row r is at[r * down + i *
// along].
typedef struct {
    const float *at;
    size_t down, along;
} scalars;

// An initializer would cost a call of memset, even for sums that never leave their registers.
INLINE void clear_bands(int rows, band *sums) {
    UNROLL
    for (int r = 0; r < rows; r++) {
        UNROLL
        for (int v = 0; v < BAND_VECTORS; v++) sums[r][v] = (vfloat){0};
    }
}

// Extends each row's chains of fma: sums[r] += value i of row r * bands[i], for i below `count`.
INLINE void multiply_bands(int rows, scalars x, band *bands, size_t count, band *sums) {
    NO_UNROLL // If it unrolls this for NEON, Clang copies every sum.
    for (size_t i = 0; i < count; i++) {
        UNROLL
        for (int r = 0; r < rows; r++) {
            vfloat factor = splat(x.at[r * x.down + i * x.along]);
            UNROLL
            for (int v = 0; v < BAND_VECTORS; v++)
                sums[r][v] = fused(factor, bands[i][v], sums[r][v]);
        }
    }
}
