// The Hadamard rotation, written as Groups.
//
// Grid    (THREADS for each BLOCK columns, tokens). Thread t holds columns t, t + THREADS, ...
// MODE    FORWARD rotates the input of a rotated matrix. NORMED applies RMSNorm first. INVERSE
//         undoes the rotation of an embedding table's rows.
// Method  Butterflies at distances under 32 are shuffles, those under THREADS go through
//         threadgroup memory, and the rest are within a thread.
#include "groups.metal"

namespace bonsai {

enum { FORWARD, NORMED, INVERSE };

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

template <int BLOCK, int THREADS>
inline void hadamard(thread float *x, threadgroup float *stage, uint tid) {
    constexpr uint EACH = BLOCK / THREADS, SIMD_GROUPS = THREADS / 32;
    UNROLL
    for (uint i = 0; i < EACH; i++) {
        float value = floored(x[i]);
        UNROLL
        for (uint n = 0; n < 5; n++) {
            float sign = (tid & 1u << n) != 0 ? -1.0f : 1.0f;
            value = fma(value, sign, simd_shuffle_xor(value, ushort(1 << n)));
        }
        stage[THREADS * i + tid] = value;
    }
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
    butterflies<EACH>(x);
    float scale = precise::divide(1.0f, precise::sqrt(float(BLOCK)));
    UNROLL
    for (uint i = 0; i < EACH; i++) x[i] *= scale;
}

} // namespace bonsai

template <int COLUMNS, int BLOCK, int THREADS, int MODE, int EPSILON, int FORMAT>
[[kernel]] void rotate(const device float *x, const device float *signs, const device float *gain,
                       device float *y,
                       uint3 threadgroup_position_in_grid [[threadgroup_position_in_grid]],
                       uint thread_index_in_threadgroup [[thread_index_in_threadgroup]]) {
    using namespace bonsai;
    constexpr uint EACH = BLOCK / THREADS;
    threadgroup float stage[BLOCK + 128];
    uint tid = thread_index_in_threadgroup, first = threadgroup_position_in_grid.x * BLOCK + tid;
    uint row = threadgroup_position_in_grid.y * COLUMNS;

    // A sign is exact, so it may join the gain.
    float values[EACH], weights[EACH];
    UNROLL
    for (uint i = 0; i < EACH; i++) {
        uint column = first + THREADS * i;
        values[i] = x[row + column];
        weights[i] = MODE == NORMED ? signs[column] * gain[column] : signs[column];
    }
    float factor = MODE == NORMED
                       ? inverse_rms_of_row<COLUMNS, THREADS>(x + row, stage + BLOCK, tid, EPSILON)
                       : 1.0f;
    UNROLL
    for (uint i = 0; i < EACH; i++)
        values[i] = MODE == INVERSE ? values[i] : values[i] * factor * weights[i];

    hadamard<BLOCK, THREADS>(values, stage, tid);
    UNROLL
    for (uint i = 0; i < EACH; i++)
        emit(MODE == INVERSE ? values[i] * weights[i] : values[i], tid % 32,
             (device Group<FORMAT> *)y + (row + first + THREADS * i) / 32);
}
