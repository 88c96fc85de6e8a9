// Looks up each token's row in a dense table.
//
// Grid    (COLUMNS, tokens). A thread writes one value.
#include "dense.metal"

template <int KIND, int COLUMNS>
[[kernel]] void embed_dense(const device int32_t *ids, const device uint16_t *weights,
                            device float *y,
                            uint3 thread_position_in_grid [[thread_position_in_grid]]) {
    uint column = thread_position_in_grid.x, token = thread_position_in_grid.y;
    y[token * COLUMNS + column] =
        bonsai::dense_weight<KIND, COLUMNS>(weights, uint(ids[token]), column);
}
