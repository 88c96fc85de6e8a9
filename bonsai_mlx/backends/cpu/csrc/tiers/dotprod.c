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

INLINE vint dot_signed(vint sum, vbyte weights, const int8_t x[4]) {
    return vdotq_s32(sum, (int8x16_t)weights, (int8x16_t)vdupq_n_s32(four_bytes(x)));
}

#include "../kernels/all.h"
const tier dotprod_tier = TIER("dotprod");
#endif
