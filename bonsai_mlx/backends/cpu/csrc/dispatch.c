// Which tiers this processor can run.
#include "ops.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

extern const tier scalar_tier, avx2_tier, avx512_tier, vnni_tier, neon_tier, dotprod_tier;

void supported_tiers(const tier *tiers[MAX_TIERS]) {
#if defined(__x86_64__)
    unsigned a, b, c, d;
    bool f16c = __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
    bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                  __builtin_cpu_supports("avx512dq");
    if (avx512 && __builtin_cpu_supports("avx512vnni")) *tiers++ = &vnni_tier;
    if (avx512) *tiers++ = &avx512_tier;
    if (f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        *tiers++ = &avx2_tier;
#elif defined(__aarch64__)
#if defined(__APPLE__)
    *tiers++ = &dotprod_tier; // Every Apple Silicon Mac has it.
#elif defined(__linux__)
    enum { ASIMD_DOT_PRODUCT = 1 << 20 };
    if (getauxval(AT_HWCAP) & ASIMD_DOT_PRODUCT) *tiers++ = &dotprod_tier;
#endif
    *tiers++ = &neon_tier;
#endif
    *tiers++ = &scalar_tier;
    *tiers = NULL;
}
