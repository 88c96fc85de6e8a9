// AVX-512 with VNNI: Cascade Lake, Ice Lake, Zen 4 and later.
#ifdef __x86_64__
#define TARGET __attribute__((target("avx512f,avx512bw,avx512vl,avx512dq,avx512vnni,fma,f16c")))
#include "vnni.h"

#include "../kernels/all.h"
const tier vnni_tier = TIER("vnni");
#endif
