// RMSNorm, written as Groups.
//
// Grid    (COLUMNS rounded up to 128, tokens), 128 to a threadgroup. A SIMD group writes one Group.
// Method  Each threadgroup sums the whole row's squares. Every load comes before the first use, so
//         the kernel waits on memory once.
#include "groups.metal"

template <int COLUMNS, int EPSILON, int FORMAT>
[[kernel]] void norm(const device float *x, const device float *gain, device float *y,
                     uint3 thread_position_in_grid [[thread_position_in_grid]]) {
    using namespace bonsai;
    threadgroup float squares[128];
    uint column = thread_position_in_grid.x, mine = min(column, uint(COLUMNS - 1));
    const device float *row = x + thread_position_in_grid.y * COLUMNS;

    float value = row[mine], weight = gain[mine];
    float factor = inverse_rms_of_row<COLUMNS, 128>(row, squares, column % 128, EPSILON);
    if (column >= COLUMNS) return;
    uint at = (thread_position_in_grid.y * COLUMNS + column) / 32;
    emit(value * factor * weight, column % 32, (device Group<FORMAT> *)y + at);
}
