// Lets the AVX-512 tiers run on any AVX2 processor. Each instruction that they use works on its two
// halves separately, or is spelled out lane by lane here.
#include <immintrin.h>
#include <cpuid.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define target(features) unused
#define __asm__(...)
#define __builtin_cpu_supports(feature) 1

typedef union {
    __m512i i;
    __m512 f;
    __m256i ints[2];
    __m256 floats[2];
    __m128i quarters[4];
    int8_t bytes[64];
    int32_t words[16];
} wide;

// clang-format off
#define INTS(op, a, b) ({ wide x_ = {.i = a}, y_ = {.i = b}; (wide){.ints = {op(x_.ints[0], y_.ints[0]), op(x_.ints[1], y_.ints[1])}}.i; })
#define LOW(v) _mm256_castsi256_si128(v)
#define HIGH(v) _mm256_extracti128_si256(v, 1)
#define FLOATS(v, n) (wide){.f = v}.floats[n]
#undef _mm512_slli_epi32
#undef _mm512_cvtps_ph

#define _mm512_shuffle_epi8(a, b) INTS(_mm256_shuffle_epi8, a, b)
#define _mm512_unpacklo_epi8(a, b) INTS(_mm256_unpacklo_epi8, a, b)
#define _mm512_unpackhi_epi8(a, b) INTS(_mm256_unpackhi_epi8, a, b)
#define _mm512_unpacklo_epi16(a, b) INTS(_mm256_unpacklo_epi16, a, b)
#define _mm512_unpackhi_epi16(a, b) INTS(_mm256_unpackhi_epi16, a, b)
#define _mm512_maddubs_epi16(a, b) INTS(_mm256_maddubs_epi16, a, b)
#define _mm512_madd_epi16(a, b) INTS(_mm256_madd_epi16, a, b)
#define _mm512_abs_epi8(a) INTS(_mm256_sign_epi8, a, a)
#define _mm512_slli_epi32(a, n) ((__m512i)((__v16su)(a) << (n)))
#define _mm512_broadcast_i32x4(a) (wide){.quarters = {a, a, a, a}}.i
#define _mm512_cvtepu16_epi32(a) (wide){.ints = {_mm256_cvtepu16_epi32(LOW(a)), _mm256_cvtepu16_epi32(HIGH(a))}}.i
#define _mm512_cvtph_ps(a) (wide){.floats = {_mm256_cvtph_ps(LOW(a)), _mm256_cvtph_ps(HIGH(a))}}.f
#define _mm512_cvtps_ph(a, mode) _mm256_set_m128i(_mm256_cvtps_ph(FLOATS(a, 1), mode), _mm256_cvtps_ph(FLOATS(a, 0), mode))
#define _mm512_max_ps(a, b) (wide){.floats = {_mm256_max_ps(FLOATS(a, 0), FLOATS(b, 0)), _mm256_max_ps(FLOATS(a, 1), FLOATS(b, 1))}}.f
#define _mm512_fmadd_ps(a, b, c) (wide){.floats = {_mm256_fmadd_ps(FLOATS(a, 0), FLOATS(b, 0), FLOATS(c, 0)), _mm256_fmadd_ps(FLOATS(a, 1), FLOATS(b, 1), FLOATS(c, 1))}}.f
#define _mm512_movepi8_mask(a) sign_bits((wide){.i = a})
#define _mm512_mask_sub_epi8(rest, mask, a, b) masked_difference((wide){.i = rest}, mask, (wide){.i = a}, (wide){.i = b}).i
#define _mm512_dpbusd_epi32(sum, a, b) dot_products((wide){.i = sum}, (wide){.i = a}, (wide){.i = b}).i
// clang-format on

static inline uint64_t sign_bits(wide a) {
    uint64_t low = (uint32_t)_mm256_movemask_epi8(a.ints[0]);
    return low | (uint64_t)_mm256_movemask_epi8(a.ints[1]) << 32;
}

static inline wide masked_difference(wide rest, uint64_t mask, wide a, wide b) {
    for (int n = 0; n < 64; n++)
        if (mask >> n & 1) rest.bytes[n] = (int8_t)(a.bytes[n] - b.bytes[n]);
    return rest;
}

static inline wide dot_products(wide sum, wide a, wide b) {
    for (int n = 0; n < 64; n++) sum.words[n / 4] += (uint8_t)a.bytes[n] * b.bytes[n];
    return sum;
}
