// The primitives that both 64-bit Arm tiers share. Each adds its own dot_bytes.
#pragma once

#include <arm_neon.h>

#define WIDTH 16
#define REGISTERS 32
#define VECTOR_REGISTER "w"
#include "../kernels/types.h"

INLINE vfloat fused(vfloat a, vfloat b, vfloat c) {
    return vfmaq_f32(c, a, b);
}
INLINE vfloat maximum(vfloat a, vfloat b) {
    return vmaxq_f32(a, b);
}

INLINE vfloat load_halves(const half *from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

INLINE vfloat load_bfloats(const uint16_t *from) {
    return (vfloat)vshll_n_u16(vld1_u16(from), 16);
}

INLINE void store_halves(half *to, vfloat v) {
    vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(v)));
}

INLINE vbyte look_up(const uint8_t table[16], vbyte nibbles) {
    return vqtbl1q_u8(vld1q_u8(table), nibbles);
}

INLINE vbyte zip_bytes(vbyte a, vbyte b, int upper) {
    return upper ? vzip2q_u8(a, b) : vzip1q_u8(a, b);
}

INLINE vshort zip_shorts(vshort a, vshort b, int upper) {
    return upper ? vzip2q_u16(a, b) : vzip1q_u16(a, b);
}

INLINE vshort join_digits(vbyte low, vbyte high, int upper) {
    return upper ? vaddw_high_u8(vshll_high_n_u8(high, 5), low)
                 : vaddw_u8(vshll_n_u8(vget_low_u8(high), 5), vget_low_u8(low));
}

INLINE vint dot_small(vint sum, vbyte codes, const group *x, int word) {
    return dot_bytes(sum, codes, x, word);
}
INLINE vint dot_small_total(vint sum) {
    return sum;
}
