// Vector arithmetic that the kernels share. Nothing here assumes any alignment.
#pragma once

// Adding this to a float of modest size rounds it to an integer, which lands in the low bits.
#define ROUNDER 12582912.0f
// The top 16 bits of ROUNDER, and of ROUNDER / 2.
enum { ROUNDER_HIGH = 0x4B40, HALF_ROUNDER_HIGH = 0x4AC0 };

INLINE vfloat splat(float x) {
    return x - (vfloat){0};
}

INLINE vfloat load(const float *from) {
    vfloat v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE vbyte load_bytes(const uint8_t *from) {
    vbyte v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE vfloat load_dense(qtype qt, const void *from, size_t index) {
    if (qt == F32) return load((const float *)from + index);
    return qt == F16 ? load_halves((const half *)from + index)
                     : load_bfloats((const uint16_t *)from + index);
}

INLINE void store(float *to, vfloat v) {
    memcpy(to, &v, sizeof v);
}
INLINE void store_bytes(uint8_t *to, vbyte v) {
    memcpy(to, &v, sizeof v);
}

INLINE void add_to(float *total, vfloat v) {
    store(total, load(total) + v);
}

INLINE vint lane_numbers(void) {
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (vint)load_bytes((const uint8_t *)numbers);
}

// Each lane gets the value of the lane whose number differs in one bit.
INLINE vfloat partners(vfloat v, int distance) {
#ifdef __clang__
    vfloat swapped;
    UNROLL
    for (int i = 0; i < LANES; i++) swapped[i] = v[i ^ distance];
    return swapped;
#else // GCC would move the lanes one by one.
    return __builtin_shuffle(v, lane_numbers() ^ distance);
#endif
}

INLINE float largest_lane(vfloat v) {
    UNROLL
    for (int bit = 3; bit >= 0; bit--)
        if (1 << bit < LANES) v = maximum(v, partners(v, 1 << bit));
    return v[0];
}

INLINE vfloat pick(vint mask, vfloat yes, vfloat no) {
    return (vfloat)((mask & (vint)yes) | (~mask & (vint)no));
}

INLINE vfloat magnitude(vfloat x) {
    return (vfloat)((vint)x & INT32_MAX);
}

// Zero below 2^-40, so that no product of such values is subnormal.
INLINE vfloat floored(vfloat x) {
    return (vfloat)((vint)x & ~(magnitude(x) < 0x1p-40f));
}

// e^x for x <= 0, the same in every backend. The result is 0 below -40, so it is never subnormal.
INLINE vfloat exponential(vfloat x) {
    vint live = x >= -40.0f;
    vfloat shifted = x * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
    vfloat r = fused(n, splat(2.12194440e-4f), fused(n, splat(-0.693359375f), x));
    const float taylor[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2, 1, 1};
    vfloat sum = splat(1.0f / 720);
    UNROLL
    for (int i = 0; i < 6; i++) sum = fused(sum, r, splat(taylor[i]));
    return (vfloat)((vint)((vuint)sum + ((vuint)shifted << 23)) & live); // Adds n to the exponent.
}

INLINE vfloat times_sigmoid(vfloat value, vfloat gate) {
    vfloat e = exponential(-magnitude(gate));
    return pick(gate >= 0, value, value * e) / (1 + e);
}

INLINE vfloat silu(vfloat x) {
    return times_sigmoid(x, x);
}

INLINE vfloat gelu_tanh(vfloat x) {
    return times_sigmoid(x, x * fused(x * x, splat(0.0713548163f), splat(1.5957691216f)));
}

INLINE vfloat gelu_erf(vfloat x) {
    const float coefficients[] = {-0.726576013f, 0.710706870f, -0.142248368f, 0.127414796f};
    vfloat t = 1 / fused(magnitude(x), splat(0.2316419f), splat(1)), series = splat(0.530702714f);
    UNROLL
    for (int i = 0; i < 4; i++) series = fused(series, t, splat(coefficients[i]));
    vfloat tail = series * t * exponential(x * -0.5f * x);
    return fused(-magnitude(x), tail, pick(x > 0, x, (vfloat){0}));
}

// Adds the upper half of the values to the lower half until one is left. Overwrites `v`.
INLINE float tree_sum(vfloat *v, int vectors) {
    UNROLL
    for (int n = vectors / 2; n; n /= 2)
        for (int i = 0; i < n; i++) v[i] += v[i + n];
    UNROLL
    for (int bit = 3; bit >= 0; bit--)
        if (1 << bit < LANES) v[0] += partners(v[0], 1 << bit);
    return v[0][0];
}

// How many calls of dot_word take a word of four bytes. Two take its even bytes, then its odd ones.
#ifdef CODE_OFFSET
enum { PARTS = 1 };
#else
enum { PARTS = 2 };
#define CODE_OFFSET(row_is_signed) 0
#endif

INLINE vint part_of(vbyte bytes, int part, bool is_signed) {
    typedef int16_t shorts __attribute__((vector_size(WIDTH)));
    if (PARTS == 1) return (vint)bytes;
    if (!is_signed) return (vint)(part ? (vshort)bytes >> 8 : (vshort)bytes & 255);
    return (vint)((shorts)(part ? (vshort)bytes : (vshort)bytes << 8) >> 8);
}

// Prefetches part `part` of `parts` of a range of bytes. The address is an integer because it may
// lie outside any buffer. The lines go to L2, which can wait on more of them than L1: on Zen 4 a
// core then decodes at 21 GB/s, not 14.
INLINE void prefetch(uintptr_t from, size_t bytes, size_t part, size_t parts) {
    size_t lines = ceil_div(ceil_div(bytes, 64), parts);
    UNROLL
    for (size_t i = 0; i < lines; i++)
        __builtin_prefetch((const void *)(from + (part * lines + i) * 64), 0, 2);
}

// Compilers regroup long integer sums into trees, whose partial results spill. This stops them.
#ifdef VECTOR_REGISTER
#define IN_REGISTER(v) __asm__("" : "+" VECTOR_REGISTER(v))
#else
#define IN_REGISTER(v) (void)0
#endif
