// Plain NEON: every 64-bit Arm processor.
#ifdef __aarch64__
#define TARGET
#include "arm.h"

INLINE vint dot_bytes(vint sum, vbyte weights, const group *x, int word) {
    int8x16_t w = (int8x16_t)weights, values = (int8x16_t)vdupq_n_s32(word_of(x, word));
    int16x8_t low = vmull_s8(vget_low_s8(w), vget_low_s8(values));
    return vpadalq_s16(sum, vpaddq_s16(low, vmull_high_s8(w, values)));
}

INLINE vint dot_word(vint sum, vint codes, int32_t word, bool row_is_signed) {
    int16x8_t a = (int16x8_t)codes, b = (int16x8_t)vdupq_n_s32(word);
    return sum + vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}

#include "../kernels/all.h"
const tier neon_tier = TIER("neon");
#endif
