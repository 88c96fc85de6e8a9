// Copies the floats of x into y.
//
// Grid    (a thread for each EACH of them, rounded up to THREADS).
template <int THREADS, int EACH>
[[kernel]] void copy(const device float *x, const constant int *x_shape, device float *y,
                     uint3 threadgroup_position_in_grid [[threadgroup_position_in_grid]],
                     uint thread_index_in_threadgroup [[thread_index_in_threadgroup]]) {
    uint first = threadgroup_position_in_grid.x * THREADS * EACH + thread_index_in_threadgroup;
    UNROLL
    for (uint n = 0; n < EACH; n++)
        if (uint i = first + n * THREADS; i < uint(x_shape[0])) y[i] = x[i];
}
