// The tier for any processor: each primitive is a plain loop over lanes.
#define WIDTH 16
#define REGISTERS 16
#define TARGET
#include "../kernels/types.h"

INLINE vfloat fused(vfloat a, vfloat b, vfloat c) {
    for (int i = 0; i < LANES; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
    return c;
}

INLINE vfloat maximum(vfloat a, vfloat b) {
    for (int i = 0; i < LANES; i++) a[i] = a[i] > b[i] ? a[i] : b[i];
    return a;
}

// A half's bits, moved to a float's places, are its value times 2^-112, even if it is subnormal.
INLINE vfloat load_halves(const half *from) {
    vint bits = {from[0], from[1], from[2], from[3]};
    vfloat magnitude = (vfloat)((bits & 0x7FFF) << 13) * 0x1p112f;
    return (vfloat)((vint)magnitude | ((bits > 0x7FFF) & INT32_MIN));
}

INLINE vfloat load_bfloats(const uint16_t *from) {
    return (vfloat)(vshort){0, from[0], 0, from[1], 0, from[2], 0, from[3]};
}

INLINE void store_halves(half *to, vfloat v) {
    vint magnitude = (vint)v & INT32_MAX;
    // Adding 0.5 rounds to a multiple of 2^-24, which is the spacing of subnormal halves.
    vint subnormal = (vint)((vfloat)magnitude + 0.5f) - 0x3F000000;
    vint normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    for (int i = 0; i < LANES; i++) {
        int32_t bits = magnitude[i] < 113 << 23 ? subnormal[i] : normal[i];
        to[i] = (half)(bits | (((vint)v)[i] < 0 ? 0x8000 : 0));
    }
}

INLINE vbyte look_up(const uint8_t table[16], vbyte nibbles) {
    vbyte found = {0};
    UNROLL
    for (int i = 0; i < WIDTH; i++) found[i] = table[nibbles[i]];
    return found;
}

INLINE vbyte zip_bytes(vbyte a, vbyte b, int upper) {
    vbyte zipped = {0};
    for (int i = 0; i < WIDTH; i++) zipped[i] = (i % 2 ? b : a)[8 * upper + i / 2];
    return zipped;
}

INLINE vshort zip_shorts(vshort a, vshort b, int upper) {
    vshort zipped = {0};
    for (int i = 0; i < WIDTH / 2; i++) zipped[i] = (i % 2 ? b : a)[4 * upper + i / 2];
    return zipped;
}

INLINE vshort join_digits(vbyte low, vbyte high, int upper) {
    vshort digits = (vshort)zip_bytes(low, high, upper);
    return (digits & 255) + (digits >> 8) * 32;
}

INLINE vint dot_signed(vint sum, vbyte weights, const int8_t x[4]) {
    for (int i = 0; i < WIDTH; i++) sum[i / 4] += (int8_t)weights[i] * x[i % 4];
    return sum;
}

INLINE vint dot_small(vint sum, vbyte codes, const int8_t x[4]) {
    return dot_signed(sum, codes, x);
}
INLINE vint dot_small_total(vint sum) {
    return sum;
}

#include "../kernels/all.h"
const tier scalar_tier = TIER("scalar");
