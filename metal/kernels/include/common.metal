// The arithmetic that all kernels share. It follows backends/arithmetic.py operation for operation.
//
// No rounded product feeds a plain add, so the bits hold even if a compiler ignores the pragmas.
#ifndef __CUDA_ARCH__
#if __METAL_VERSION__ >= 320 // Before that, MLX's own compile option is all there is.
#pragma METAL fp math_mode(safe)
#endif
#pragma METAL fp contract(off)

// An array stays in registers only if every loop that indexes it is unrolled.
#define UNROLL _Pragma("clang loop unroll(full)")
#define NO_UNROLL _Pragma("clang loop unroll(disable)")
#endif

namespace bonsai {

// Adds a dot product of four to `sum`, in a fixed order.
inline float chain(float4 a, float4 b, float sum) {
    return fma(a[3], b[3], fma(a[2], b[2], fma(a[1], b[1], fma(a[0], b[0], sum))));
}

// Sums each LANES adjacent lanes in a fixed, halving order. All of them end with the same bits.
template <int LANES = 32> inline float tree_sum(float x) {
    UNROLL
    for (uint i = 0; i < 5; i++)
        if ((16 >> i) < LANES) x += simd_shuffle_xor(x, ushort(16 >> i));
    return x;
}

// Adds up 128 partial sums, of which lane l brings numbers l, l + 32, l + 64 and l + 96.
inline float total_of(const thread float *a) {
    return tree_sum((a[0] + a[2]) + (a[1] + a[3]));
}

// Waits for a threadgroup to write 128 partial sums, and takes the four that `total_of` wants.
inline void gather_partial_sums(const threadgroup float *all, uint lane, thread float *own) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
    UNROLL
    for (uint i = 0; i < 4; i++) own[i] = all[32 * i + lane];
}

// `epsilon` is a float's bits, since a template takes only integers.
inline float inverse_rms(const thread float *squares, uint size, int epsilon) {
    float mean = precise::divide(total_of(squares), float(size));
    return precise::divide(1.0f, precise::sqrt(mean + as_type<float>(epsilon)));
}

// Returns 1 / RMS of a row. A whole threadgroup calls this, and shares out the 128 partial sums.
template <int COLUMNS, int THREADS>
inline float inverse_rms_of_row(const device float *row, threadgroup float *squares, uint tid,
                                int epsilon) {
    constexpr uint EACH = (COLUMNS + 127) / 128;
    for (uint n = tid; n < 128; n += THREADS) {
        float loaded[EACH], sum = 0.0f;
        UNROLL
        for (uint i = 0; i < EACH; i++)
            loaded[i] = 128 * i + 127 < COLUMNS || 128 * i + n < COLUMNS ? row[128 * i + n] : 0.0f;
        UNROLL
        for (uint i = 0; i < EACH; i++) sum = fma(loaded[i], loaded[i], sum);
        squares[n] = sum;
    }
    float sums[4];
    gather_partial_sums(squares, tid % 32, sums);
    return inverse_rms(sums, COLUMNS, epsilon);
}

// Returns e^x for x <= 0, and 0 below -40, so that no subnormal arises.
inline float exponential(float x) {
    if (!(x >= -40.0f)) return 0.0f;
    float n = rint(x * 1.44269504f);
    float r = fma(n, 2.12194440e-4f, fma(n, -0.693359375f, x));
    float sum =
        fma(fma(fma(1.38888892e-3f, r, 8.33333377e-3f), r, 4.16666679e-2f), r, 0.166666672f);
    sum = fma(fma(fma(sum, r, 0.5f), r, 1.0f), r, 1.0f);
    return sum * as_type<float>((int(n) + 127) << 23);
}

inline float times_sigmoid(float value, float gate) {
    float e = exponential(-fabs(gate));
    return precise::divide(gate >= 0.0f ? value : value * e, 1.0f + e);
}

inline float silu(float x) {
    return times_sigmoid(x, x);
}

// Turns a pair of a head's elements by one of RoPE's angles.
inline float2 rope_pair(float a, float b, float cosine, float sine) {
    return float2(fma(a, cosine, -(b * sine)), fma(a, sine, b * cosine));
}

// Flushes a tiny value to zero, so that no later product is subnormal.
inline float floored(float x) {
    return fabs(x) < 9.09494702e-13f ? 0.0f : x; // 2^-40
}

// Limits a value to the range of a half.
inline float clipped(float x) {
    return fmin(fmax(x, -65504.0f), 65504.0f);
}

// Whether a group of values is so small that it is stored as zeros.
inline bool vanishes(float peak) {
    return fabs(peak) < 8.67361738e-19f; // 2^-60
}

} // namespace bonsai
