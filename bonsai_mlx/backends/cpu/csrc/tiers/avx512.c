// AVX-512 without VNNI: Skylake servers.
#ifdef __x86_64__
#define TARGET __attribute__((target("avx512f,avx512bw,avx512vl,avx512dq,fma,f16c")))
#include "avx512.h"

// Sums stay in 16 bits: eight pairs of at most 15 * 127 fit.
INLINE vint dot_small(vint sum, vbyte codes, const group *x, int word) {
    return (vint)((vshort)sum + (vshort)_mm512_maddubs_epi16((raw)codes, repeated(x, word)));
}

INLINE vint dot_small_total(vint sum) {
    return (vint)_mm512_madd_epi16((raw)sum, (raw)((vshort){0} + 1));
}

// The multiplies want one side unsigned, so each weight hands its sign to its activation.
INLINE raw signed_as(vbyte weights, raw x) {
    return _mm512_mask_sub_epi8(x, _mm512_movepi8_mask((raw)weights), (raw){0}, x);
}

INLINE vint dot_bytes(vint sum, vbyte weights, const group *x, int word) {
    raw pairs =
        _mm512_maddubs_epi16(_mm512_abs_epi8((raw)weights), signed_as(weights, repeated(x, word)));
    return sum + dot_small_total((vint)pairs);
}

INLINE vint dot_word(vint sum, vint codes, int32_t word, bool row_is_signed) {
    return sum + (vint)_mm512_madd_epi16((raw)codes, (raw)((vint){0} + word));
}

#include "../kernels/all.h"
const tier avx512_tier = TIER("avx512");
#endif
