// LayerNorm, written as Groups.
//
// Grid    (128, rows). Thread n keeps columns n, n + 128, ... in registers, and so has partial sum
//         n of the mean and of the variance.
#include "groups.metal"

template <int COLUMNS, int EPSILON, int FORMAT>
[[kernel]] void layer_norm(const device float *x, const device float *gain,
                           const device float *bias, device float *y,
                           uint3 thread_position_in_grid [[thread_position_in_grid]]) {
    using namespace bonsai;
    constexpr uint EACH = (COLUMNS + 127) / 128;
    threadgroup float sums[128];
    threadgroup float squares[128];
    uint tid = thread_position_in_grid.x, lane = tid % 32;
    uint start = thread_position_in_grid.y * COLUMNS;

    float values[EACH], partial[4], sum = 0.0f, square = 0.0f;
    UNROLL
    for (uint i = 0; i < EACH; i++) {
        values[i] = 128 * i + tid < COLUMNS ? x[start + 128 * i + tid] : 0.0f;
        sum += values[i];
    }
    sums[tid] = sum;
    gather_partial_sums(sums, lane, partial);
    float mean = precise::divide(total_of(partial), float(COLUMNS));

    UNROLL
    for (uint i = 0; i < EACH; i++) {
        if (128 * i + tid < COLUMNS) values[i] -= mean;
        square = fma(values[i], values[i], square);
    }
    squares[tid] = square;
    gather_partial_sums(squares, lane, partial);
    float factor = inverse_rms(partial, COLUMNS, EPSILON);

    UNROLL
    for (uint i = 0; i < EACH; i++) {
        uint column = 128 * i + tid;
        if (column >= COLUMNS) continue;
        float result = fma(values[i] * factor, gain[column], bias[column]);
        emit(result, lane, (device Group<FORMAT> *)y + (start + column) / 32);
    }
}
