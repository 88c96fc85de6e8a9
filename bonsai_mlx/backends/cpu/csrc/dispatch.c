// Which tiers this processor can run.
#define _DEFAULT_SOURCE
#include "ops.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

extern const tier scalar_tier, avx2_tier, avx512_tier, vnni_tier, amx_tier, neon_tier, dotprod_tier;

#ifdef CAN_BUILD_AMX
#include <sys/syscall.h>
#include <unistd.h>

// Linux lends a process the tiles on request, and refuses if the processor has none.
static bool amx_is_permitted(void) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}
#endif

void supported_tiers(const tier *tiers[MAX_TIERS]) {
#if defined(__x86_64__)
    unsigned a, b, c, d;
    bool f16c = __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
    bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                  __builtin_cpu_supports("avx512dq");
    bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
#ifdef CAN_BUILD_AMX
    if (vnni && amx_is_permitted()) *tiers++ = &amx_tier;
#endif
    if (vnni) *tiers++ = &vnni_tier;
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
