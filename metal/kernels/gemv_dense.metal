// y = x @ weights.T for a dense head, on float activations.
//
// Grid    (ROWS rounded up to 32, tokens). A thread walks one row, run by run.
#include "common.metal"
#include "dense.metal"

template <int KIND, int ROWS, int COLUMNS>
[[kernel]] void gemv_dense(const device float *x, const device uint16_t *weights, device float *y,
                           uint3 thread_position_in_grid [[thread_position_in_grid]]) {
    uint row = thread_position_in_grid.x, token = thread_position_in_grid.y;
    if (row >= ROWS) return;
    float total = 0.0f;
    for (uint start = 0; start < COLUMNS; start += 256) {
        float sum = 0.0f;
        for (uint i = start; i < start + 256 && i < COLUMNS; i++)
            sum = fma(bonsai::dense_weight<KIND, COLUMNS>(weights, row, i), x[token * COLUMNS + i],
                      sum);
        total += sum;
    }
    y[token * ROWS + row] = total;
}
