// AVX-512's primitives, with VNNI's dot products.
#pragma once

#define INT8_ZERO 128 // The instruction wants the weights unsigned.
#include "avx512.h"

INLINE vint dot_small(vint sum, vbyte codes, const group *x, int word) {
    return (vint)_mm512_dpbusd_epi32((raw)sum, (raw)codes, repeated(x, word));
}

INLINE vint dot_small_total(vint sum) {
    return sum;
}

INLINE vint dot_bytes(vint sum, vbyte weights, const group *x, int word) {
    return dot_small(sum, weights, x, word);
}

// The instruction takes one side unsigned and the other signed.
#define CODE_OFFSET(row_is_signed) ((row_is_signed) ? 128 : 0)
INLINE vint dot_word(vint sum, vint codes, int32_t word, bool row_is_signed) {
    raw row = (raw)((vint){0} + word);
    return (vint)(row_is_signed ? _mm512_dpbusd_epi32((raw)sum, (raw)codes, row)
                                : _mm512_dpbusd_epi32((raw)sum, row, (raw)codes));
}
