// The Hadamard rotation, as Groups.
//
// Grid    (THREADS for each BLOCK columns, tokens). Thread t holds columns t, t + THREADS, ...
// WAY     INTO a rotated matrix's basis, NORMED on the way there, or BACK from a table's.
// Method  Butterflies at distances under 32 are shuffles, those under THREADS go through
//         threadgroup memory, and the rest are within a thread.
#include "groups.metal"

namespace bonsai {

enum { INTO, NORMED, BACK };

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
inline void hadamard(thread float *x, threadgroup float *stage, uint me) {
    constexpr uint EACH = BLOCK / THREADS, TEAMS = THREADS / 32;
    UNROLL
    for (uint i = 0; i < EACH; i++) {
        float value = floored(x[i]);
        UNROLL
        for (uint n = 0; n < 5; n++) {
            float sign = (me & 1u << n) != 0 ? -1.0f : 1.0f;
            value = fma(value, sign, simd_shuffle_xor(value, ushort(1 << n)));
        }
        stage[THREADS * i + me] = value;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    for (uint i = me / 32; i < EACH; i += TEAMS) {
        threadgroup float *mine = stage + THREADS * i + me % 32;
        float across[TEAMS];
        UNROLL
        for (uint n = 0; n < TEAMS; n++) across[n] = mine[32 * n];
        butterflies<TEAMS>(across);
        UNROLL
        for (uint n = 0; n < TEAMS; n++) mine[32 * n] = across[n];
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    UNROLL
    for (uint i = 0; i < EACH; i++) x[i] = stage[THREADS * i + me];
    butterflies<EACH>(x);
    float scale = precise::divide(1.0f, precise::sqrt(float(BLOCK)));
    UNROLL
    for (uint i = 0; i < EACH; i++) x[i] *= scale;
}

} // namespace bonsai

template <int COLUMNS, int BLOCK, int THREADS, int WAY, int EPSILON, int FORM>
[[kernel]] void rotate(const device float *x, const device float *signs, const device float *gain,
                       device float *y,
                       uint3 threadgroup_position_in_grid [[threadgroup_position_in_grid]],
                       uint thread_index_in_threadgroup [[thread_index_in_threadgroup]]) {
    using namespace bonsai;
    constexpr uint EACH = BLOCK / THREADS;
    threadgroup float stage[BLOCK + 128];
    uint me = thread_index_in_threadgroup, first = threadgroup_position_in_grid.x * BLOCK + me;
    uint row = threadgroup_position_in_grid.y * COLUMNS;

    // A sign is exact, so it may join the gain.
    float values[EACH], weights[EACH];
    UNROLL
    for (uint i = 0; i < EACH; i++) {
        uint column = first + THREADS * i;
        values[i] = x[row + column];
        weights[i] = WAY == NORMED ? signs[column] * gain[column] : signs[column];
    }
    float factor = WAY == NORMED
                       ? inverse_rms_of_row<COLUMNS, THREADS>(x + row, stage + BLOCK, me, EPSILON)
                       : 1.0f;
    UNROLL
    for (uint i = 0; i < EACH; i++)
        values[i] = WAY == BACK ? values[i] : values[i] * factor * weights[i];

    hadamard<BLOCK, THREADS>(values, stage, me);
    UNROLL
    for (uint i = 0; i < EACH; i++)
        emit(WAY == BACK ? values[i] * weights[i] : values[i], me % 32,
             (device Group<FORM> *)y + (row + first + THREADS * i) / 32);
}
