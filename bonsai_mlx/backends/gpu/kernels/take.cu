// Copies some rows of x, which is [rows, width] of 32-bit words.
//
// Grid    (THREADS for each row that is taken).
template <int THREADS>
[[kernel]] void take(const device uint32_t *x, const constant int *x_shape,
                     const device int32_t *rows, device uint32_t *y,
                     uint3 threadgroup_position_in_grid [[threadgroup_position_in_grid]],
                     uint thread_index_in_threadgroup [[thread_index_in_threadgroup]]) {
    ulong row = threadgroup_position_in_grid.x, width = x_shape[1];
    for (ulong i = thread_index_in_threadgroup; i < width; i += THREADS)
        y[row * width + i] = x[rows[row] * width + i];
}
