// AVX-512 with VNNI: Cascade Lake, Ice Lake, Zen 4 and later.
#ifdef __x86_64__
#define TARGET __attribute__((target("avx512f,avx512bw,avx512vl,avx512dq,avx512vnni,fma,f16c")))
#include "avx512.h"

INLINE vint dot_small(vint sum, vbyte codes, const group *x, int word) {
    return (vint)_mm512_dpbusd_epi32((raw)sum, (raw)codes, repeated(x, word));
}

INLINE vint dot_small_total(vint sum) {
    return sum;
}

INLINE vint dot_signed(vint sum, vbyte weights, const group *x, int word) {
    raw magnitudes = _mm512_abs_epi8((raw)weights);
    return (vint)_mm512_dpbusd_epi32((raw)sum, magnitudes, signed_as(weights, repeated(x, word)));
}

#include "../kernels/all.h"
const tier vnni_tier = TIER("vnni");
#endif
