// The primitives that the AVX-512 tiers share, which is all but the dot products.
#pragma once

#include <immintrin.h>

#define WIDTH 64
#define REGISTERS 32
#define VECTOR_REGISTER "v"
#include "../kernels/types.h"

typedef __m512i raw;

INLINE vfloat fused(vfloat a, vfloat b, vfloat c) {
    return _mm512_fmadd_ps(a, b, c);
}
INLINE vfloat maximum(vfloat a, vfloat b) {
    return _mm512_max_ps(a, b);
}

INLINE vfloat load_halves(const half *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)from));
}

INLINE vfloat load_bfloats(const uint16_t *from) {
    return (vfloat)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from)),
                                     16);
}

INLINE void store_halves(half *to, vfloat v) {
    _mm256_storeu_si256((void *)to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vbyte look_up(const uint8_t table[16], vbyte nibbles) {
    raw copies = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table));
    return (vbyte)_mm512_shuffle_epi8(copies, (raw)nibbles);
}

INLINE vbyte zip_bytes(vbyte a, vbyte b, int upper) {
    return (vbyte)(upper ? _mm512_unpackhi_epi8((raw)a, (raw)b)
                         : _mm512_unpacklo_epi8((raw)a, (raw)b));
}

INLINE vshort zip_shorts(vshort a, vshort b, int upper) {
    return (vshort)(upper ? _mm512_unpackhi_epi16((raw)a, (raw)b)
                          : _mm512_unpacklo_epi16((raw)a, (raw)b));
}

INLINE vshort join_digits(vbyte low, vbyte high, int upper) {
    return (vshort)_mm512_maddubs_epi16((raw)zip_bytes(low, high, upper),
                                        (raw)((vshort){0} + 0x2001));
}

INLINE raw repeated(const group *x, int word) {
    return (raw)((vint){0} + word_of(x, word));
}
