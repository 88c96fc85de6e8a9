// The tier for any processor: plain C, with no instruction that has to be asked for.
#define WIDTH 16
#define REGISTERS 16
#define TARGET
#include "../kernels/types.h"

__attribute__((noinline)) static vfloat fused_lanes(vfloat a, vfloat b, vfloat c) {
    return (vfloat){__builtin_fmaf(a[0], b[0], c[0]), __builtin_fmaf(a[1], b[1], c[1]),
                    __builtin_fmaf(a[2], b[2], c[2]), __builtin_fmaf(a[3], b[3], c[3])};
}

INLINE vfloat fused(vfloat a, vfloat b, vfloat c) {
    return fused_lanes(a, b, c);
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

// A call keeps the unrolled kernels small, and words keep the lookups out of vector registers.
__attribute__((noinline)) static vbyte look_up_words(const uint8_t *table, vbyte nibbles) {
    typedef uint64_t words __attribute__((vector_size(WIDTH)));
    uint64_t low = 0, high = 0;
    UNROLL
    for (int shift = 0; shift < 64; shift += 8) {
        low |= (uint64_t)table[((words)nibbles)[0] >> shift & 255] << shift;
        high |= (uint64_t)table[((words)nibbles)[1] >> shift & 255] << shift;
    }
    return (vbyte)(words){low, high};
}

INLINE vbyte look_up(const uint8_t table[16], vbyte nibbles) {
    return look_up_words(table, nibbles);
}

INLINE vbyte zip_bytes(vbyte a, vbyte b, int upper) {
    int i = 8 * upper;
    return (vbyte){a[i],     b[i],     a[i + 1], b[i + 1], a[i + 2], b[i + 2], a[i + 3], b[i + 3],
                   a[i + 4], b[i + 4], a[i + 5], b[i + 5], a[i + 6], b[i + 6], a[i + 7], b[i + 7]};
}

INLINE vshort zip_shorts(vshort a, vshort b, int upper) {
    int i = 4 * upper;
    return (vshort){a[i], b[i], a[i + 1], b[i + 1], a[i + 2], b[i + 2], a[i + 3], b[i + 3]};
}

INLINE vshort join_digits(vbyte low, vbyte high, int upper) {
    vshort digits = (vshort)zip_bytes(low, high, upper);
    return (digits & 255) + (digits >> 8) * 32;
}

// Even and odd bytes are multiplied as 16-bit numbers, which every processor's compiler handles
// well.
typedef int16_t pairs __attribute__((vector_size(WIDTH)));

INLINE pairs pair_products(vbyte weights, const group *x, int word) {
    vshort w = (vshort)weights, v = (vshort)((vint){0} + word_of(x, word));
    return ((pairs)(w << 8) >> 8) * ((pairs)(v << 8) >> 8) + ((pairs)w >> 8) * ((pairs)v >> 8);
}

INLINE vint dot_small(vint sum, vbyte codes, const group *x, int word) {
    return (vint)((pairs)sum + pair_products(codes, x, word));
}

INLINE vint dot_small_total(vint sum) {
    return (sum >> 16) + (((sum & 0xFFFF) ^ 0x8000) - 0x8000);
}

INLINE vint dot_bytes(vint sum, vbyte weights, const group *x, int word) {
    return sum + dot_small_total((vint)pair_products(weights, x, word));
}

INLINE vint dot_word(vint sum, vint codes, int32_t word, bool row_is_signed) {
    for (int i = 0; i < LANES; i++)
        sum[i] += (int16_t)codes[i] * (int16_t)word + (codes[i] >> 16) * (word >> 16);
    return sum;
}

#include "../kernels/all.h"
const tier scalar_tier = TIER("scalar");
