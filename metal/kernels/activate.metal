// What follows an encoder's matrix product: y = activation(x + bias) + residual, written as Groups.
// With none of the three, this is the quantizer alone.
//
// Grid    (columns rounded up to 128, rows), 128 to a threadgroup. A SIMD group writes one Group.
#include "groups.metal"

namespace bonsai {

enum { NO_ACTIVATION, GELU_TANH, GELU_ERF };

inline float gelu_tanh(float x) {
    return times_sigmoid(x, x * fma(x * x, 0.0713548163f, 1.5957691216f));
}

inline float gelu_erf(float x) {
    float t = precise::divide(1.0f, fma(fabs(x), 0.2316419f, 1.0f));
    float series = fma(fma(0.530702714f, t, -0.726576013f), t, 0.710706870f);
    series = fma(fma(series, t, -0.142248368f), t, 0.127414796f);
    float tail = series * t * exponential(x * -0.5f * x);
    return fma(-fabs(x), tail, x > 0.0f ? x : 0.0f);
}

} // namespace bonsai

template <int BIASED, int ACTIVATION, int ADDS, int FORMAT>
[[kernel]] void activate(const device float *x, const constant int *x_shape,
                         const device float *bias, const device float *residual, device float *y,
                         uint3 thread_position_in_grid [[thread_position_in_grid]]) {
    using namespace bonsai;
    uint column = thread_position_in_grid.x, columns = uint(x_shape[1]);
    if (column >= columns) return;
    uint at = thread_position_in_grid.y * columns + column;
    float value = BIASED ? x[at] + bias[column] : x[at];
    if (ACTIVATION == GELU_TANH) value = gelu_tanh(value);
    if (ACTIVATION == GELU_ERF) value = gelu_erf(value);
    emit(ADDS ? value + residual[at] : value, column % 32, (device Group<FORMAT> *)y + at / 32);
}
