// The normalized Walsh-Hadamard transform, and with it the rotation of a head in a quantized cache.
//
// Butterflies at distances under 32 are shuffles, those between SIMD groups go through threadgroup
// memory, and the rest are within a thread.
#include "common.metal"

namespace bonsai {

template <int COUNT> inline void butterflies(thread float *x) {
    UNROLL
    for (uint distance = 1; distance < COUNT; distance *= 2) {
        UNROLL
        for (uint n = 0; n < COUNT / 2; n++) {
            uint i = n / distance * 2 * distance + n % distance;
            float a = x[i], b = x[i + distance];
            x[i] = a + b;
            x[i + distance] = a - b;
        }
    }
}

// Starts a transform: floors a value, and does the butterflies between lanes.
inline float lane_butterflies(float x, uint tid) {
    x = floored(x);
    UNROLL
    for (uint n = 0; n < 5; n++) {
        float sign = (tid & 1u << n) != 0 ? -1.0f : 1.0f;
        x = fma(x, sign, simd_shuffle_xor(x, ushort(1 << n)));
    }
    return x;
}

// Ends a transform: does the butterflies within a thread, and normalizes.
template <int BLOCK, int EACH> inline void last_butterflies(thread float *x) {
    butterflies<EACH>(x);
    float scale = precise::divide(1.0f, precise::sqrt(float(BLOCK)));
    UNROLL
    for (uint i = 0; i < EACH; i++) x[i] *= scale;
}

// Transforms a block within a threadgroup, whose thread t holds values t, t + THREADS, ...
template <int BLOCK, int THREADS>
inline void hadamard(thread float *x, threadgroup float *stage, uint tid) {
    constexpr uint EACH = BLOCK / THREADS, SIMD_GROUPS = THREADS / 32;
    UNROLL
    for (uint i = 0; i < EACH; i++) stage[THREADS * i + tid] = lane_butterflies(x[i], tid);
    threadgroup_barrier(mem_flags::mem_threadgroup);

    for (uint i = tid / 32; i < EACH; i += SIMD_GROUPS) {
        threadgroup float *mine = stage + THREADS * i + tid % 32;
        float across[SIMD_GROUPS];
        UNROLL
        for (uint n = 0; n < SIMD_GROUPS; n++) across[n] = mine[32 * n];
        butterflies<SIMD_GROUPS>(across);
        UNROLL
        for (uint n = 0; n < SIMD_GROUPS; n++) mine[32 * n] = across[n];
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    UNROLL
    for (uint i = 0; i < EACH; i++) x[i] = stage[THREADS * i + tid];
    last_butterflies<BLOCK, EACH>(x);
}

// A head is rotated in blocks of the largest power of two that divides its size.
constexpr uint head_block(uint size) {
    return size & (0u - size);
}

// The sign of a head's dimension, from the Rudin-Shapiro sequence.
inline float head_sign(uint i) {
    return popcount(i & i >> 1) % 2 == 1 ? -1.0f : 1.0f;
}

// Transforms a head within one SIMD group, whose lane l holds dimensions l, l + 32, ...
template <int SIZE> inline void transform_head(thread float *x, uint lane) {
    constexpr uint BLOCK = head_block(SIZE);
    UNROLL
    for (uint i = 0; i < SIZE / 32; i++) x[i] = lane_butterflies(x[i], lane);
    UNROLL
    for (uint i = 0; i < SIZE / 32; i += BLOCK / 32) last_butterflies<BLOCK, BLOCK / 32>(x + i);
}

template <int SIZE> inline void rotate_head(thread float *x, uint lane) {
    UNROLL
    for (uint i = 0; i < SIZE / 32; i++) x[i] = clipped(x[i]) * head_sign(32 * i + lane);
    transform_head<SIZE>(x, lane);
}

template <int SIZE> inline void unrotate_head(thread float *x, uint lane) {
    transform_head<SIZE>(x, lane);
    UNROLL
    for (uint i = 0; i < SIZE / 32; i++) x[i] *= head_sign(32 * i + lane);
}

} // namespace bonsai
