// What the kernels share. They follow bonsai_mlx/backends/arithmetic.py operation for operation.
//
// No rounded product feeds a plain add, so the bits hold even if a compiler ignores the pragmas.
#if __METAL_VERSION__ >= 320 // Before that, MLX's own compile option is all there is.
#pragma METAL fp math_mode(safe)
#endif
#pragma METAL fp contract(off)

// An array stays in registers only if every loop that indexes it is unrolled.
#define UNROLL _Pragma("clang loop unroll(full)")

namespace bonsai {

// 32 activations, quantized to int8, in the forms that the matrix kernels want.
struct Group {
    uint planes[8];  // Bit i of plane p is bit p of value i, in two's complement.
    half values[32]; // Whole numbers within +-127.
    float scale;
    int sum;
    int padding[2];
};

// The 32 lanes of a SIMD group call this together, each with its own activation.
inline void quantize(float x, uint lane, device Group *group) {
    float peak = simd_max(fabs(x));
    bool vanishing = peak < 8.67361738e-19f; // 2^-60
    float value = rint(x * (vanishing ? 0.0f : precise::divide(127.0f, peak)));
    int whole = int(value);
    for (uint p = 0; p < 8; p++) {
        uint plane = uint(simd_vote::vote_t(simd_ballot(((whole >> p) & 1) != 0)));
        if (lane == p) group->planes[p] = plane;
    }
    group->values[lane] = half(value);
    int sum = simd_sum(whole);
    if (lane == 0) {
        group->scale = vanishing ? 0.0f : precise::divide(peak, 127.0f);
        group->sum = sum;
        group->padding[0] = group->padding[1] = 0;
    }
}

// The halving tree over 32 lanes. Every lane ends with the same bits.
inline float tree_sum(float x) {
    for (ushort distance = 16; distance > 0; distance /= 2) x += simd_shuffle_xor(x, distance);
    return x;
}

// 1 / rms(x). Lane l holds accumulators l, l + 32, l + 64 and l + 96 of the 128.
template <int SIZE> inline float inverse_rms(const device float *x, uint lane, float epsilon) {
    float a[4] = {0.0f, 0.0f, 0.0f, 0.0f};
    for (uint start = 0; start < SIZE; start += 128) {
        for (uint i = 0; i < 4 && start + 32 * i < SIZE; i++) {
            float value = x[start + 32 * i + lane];
            a[i] = fma(value, value, a[i]);
        }
    }
    float mean = precise::divide(tree_sum((a[0] + a[2]) + (a[1] + a[3])), float(SIZE));
    return precise::divide(1.0f, precise::sqrt(mean + epsilon));
}

// e^x for x <= 0. It is 0 below -40, so that no subnormal arises.
inline float exponential(float x) {
    if (!(x >= -40.0f)) return 0.0f;
    float n = rint(x * 1.44269504f);
    float r = fma(n, 2.12194440e-4f, fma(n, -0.693359375f, x));
    float sum =
        fma(fma(fma(1.38888892e-3f, r, 8.33333377e-3f), r, 4.16666679e-2f), r, 0.166666672f);
    sum = fma(fma(fma(sum, r, 0.5f), r, 1.0f), r, 1.0f);
    return sum * as_type<float>((int(n) + 127) << 23);
}

inline float swiglu(float gate, float up) {
    float e = exponential(-fabs(gate));
    return precise::divide(gate >= 0.0f ? gate : gate * e, 1.0f + e) * up;
}

} // namespace bonsai
