// The Hadamard rotation, written as Groups.
//
// Grid    (THREADS for each BLOCK columns, tokens). Thread t holds columns t, t + THREADS, ...
// MODE    FORWARD rotates the input of a rotated matrix. NORMED applies RMSNorm first. INVERSE
//         undoes the rotation of an embedding table's rows.
#include "groups.metal"
#include "hadamard.metal"

namespace bonsai {

enum { FORWARD, NORMED, INVERSE };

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
