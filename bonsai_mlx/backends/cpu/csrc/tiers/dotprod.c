// NEON with the dot product instructions: Apple Silicon, and Cortex-A76 onwards.
#ifdef __aarch64__
#if defined(__ARM_FEATURE_DOTPROD)
#define TARGET
#elif defined(__clang__)
#define TARGET __attribute__((target("dotprod")))
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#endif
#include "arm.h"

INLINE vint dot_bytes(vint sum, vbyte weights, const group *x, int word) {
    int8x16_t w = (int8x16_t)weights, values = vld1q_s8(x->values + word / 4 * 16);
    switch (word % 4) { // The lane must be a literal.
    case 0: return vdotq_laneq_s32(sum, w, values, 0);
    case 1: return vdotq_laneq_s32(sum, w, values, 1);
    case 2: return vdotq_laneq_s32(sum, w, values, 2);
    default: return vdotq_laneq_s32(sum, w, values, 3);
    }
}

// The instructions take both sides signed, or both unsigned.
#define CODE_OFFSET(row_is_signed) ((row_is_signed) ? 0 : 128)
INLINE vint dot_word(vint sum, vint codes, int32_t word, bool row_is_signed) {
    vint row = vdupq_n_s32(word);
    return row_is_signed ? vdotq_s32(sum, (int8x16_t)codes, (int8x16_t)row)
                         : (vint)vdotq_u32((uint32x4_t)sum, (vbyte)codes, (vbyte)row);
}

#include "../kernels/all.h"
const tier dotprod_tier = TIER("dotprod");
#endif
