// RMSNorm, then the quantizer. The floats are kept too, for a dense head.
//
// Grid    (COLUMNS / 4, tokens). A SIMD group writes 128 columns.
// Method  Each SIMD group sums the whole row's squares for itself, which spares a barrier.
#include "common.metal"

template <int COLUMNS>
[[kernel]] void norm(const device float *x, const device float *gain, const constant float &epsilon,
                     device float *y, device uint32_t *groups,
                     uint3 thread_position_in_grid [[thread_position_in_grid]]) {
    uint lane = thread_position_in_grid.x % 32, first = thread_position_in_grid.x / 32 * 128;
    uint row = thread_position_in_grid.y * COLUMNS;
    float factor = bonsai::inverse_rms<COLUMNS>(x + row, lane, epsilon);
    for (uint column = first + lane; column < first + 128; column += 32) {
        float value = x[row + column] * factor * gain[column];
        y[row + column] = value;
        bonsai::quantize(value, lane, (device bonsai::Group *)groups + (row + column) / 32);
    }
}
