// AVX2 with FMA and F16C: x86 processors since 2013.
#ifdef __x86_64__
#include <immintrin.h>

#define WIDTH 32
#define REGISTERS 16
#define VECTOR_REGISTER "x"
#define TARGET __attribute__((target("avx2,fma,f16c")))
#include "../kernels/types.h"

typedef __m256i raw;

INLINE __m128i load_16(const void *from) {
    return _mm_loadu_si128(from);
}

INLINE vfloat fused(vfloat a, vfloat b, vfloat c) {
    return _mm256_fmadd_ps(a, b, c);
}
INLINE vfloat maximum(vfloat a, vfloat b) {
    return _mm256_max_ps(a, b);
}
INLINE vfloat load_halves(const half *from) {
    return _mm256_cvtph_ps(load_16(from));
}

INLINE vfloat load_bfloats(const uint16_t *from) {
    return (vfloat)_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_16(from)), 16);
}

INLINE void store_halves(half *to, vfloat v) {
    _mm_storeu_si128((void *)to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vbyte look_up(const uint8_t table[16], vbyte nibbles) {
    return (vbyte)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_16(table)), (raw)nibbles);
}

INLINE vbyte zip_bytes(vbyte a, vbyte b, int upper) {
    return (vbyte)(upper ? _mm256_unpackhi_epi8((raw)a, (raw)b)
                         : _mm256_unpacklo_epi8((raw)a, (raw)b));
}

INLINE vshort zip_shorts(vshort a, vshort b, int upper) {
    return (vshort)(upper ? _mm256_unpackhi_epi16((raw)a, (raw)b)
                          : _mm256_unpacklo_epi16((raw)a, (raw)b));
}

INLINE vshort join_digits(vbyte low, vbyte high, int upper) {
    return (vshort)_mm256_maddubs_epi16((raw)zip_bytes(low, high, upper),
                                        _mm256_set1_epi16(0x2001));
}

// Sums stay in 16 bits: eight pairs of at most 15 * 127 fit.
INLINE vint dot_small(vint sum, vbyte codes, const group *x, int word) {
    raw pairs = _mm256_maddubs_epi16((raw)codes, _mm256_set1_epi32(word_of(x, word)));
    return (vint)_mm256_add_epi16((raw)sum, pairs);
}

INLINE vint dot_small_total(vint sum) {
    return (vint)_mm256_madd_epi16((raw)sum, _mm256_set1_epi16(1));
}

// The multiply wants one side unsigned, so each weight hands its sign to its activation.
INLINE vint dot_bytes(vint sum, vbyte weights, const group *x, int word) {
    raw signed_x = _mm256_sign_epi8(_mm256_set1_epi32(word_of(x, word)), (raw)weights);
    return sum +
           dot_small_total((vint)_mm256_maddubs_epi16(_mm256_abs_epi8((raw)weights), signed_x));
}

// On AMD's cores this takes two thirds of the time of dot_bytes, whose signs use the multipliers.
#define PREFERS_DOT_WORD
INLINE vint dot_word(vint sum, vint codes, int32_t word, bool row_is_signed) {
    return sum + (vint)_mm256_madd_epi16((raw)codes, _mm256_set1_epi32(word));
}

#include "../kernels/all.h"
const tier avx2_tier = TIER("avx2");
#endif
