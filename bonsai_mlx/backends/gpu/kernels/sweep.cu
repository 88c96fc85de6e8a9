// Reads all of x and does next to nothing with it, to measure the memory's bandwidth.
//
// Grid    (one for each 4 * EACH words of x).
template <int EACH>
[[kernel]] void sweep(const device uint32_t *x, const constant int *x_shape, device uint32_t *y,
                      uint3 thread_position_in_grid [[thread_position_in_grid]]) {
    uint all = 0, threads = uint(x_shape[0]) / (4 * EACH);
    UNROLL
    for (uint i = 0; i < EACH; i++) {
        uint4 four = ((const uint4 *)x)[i * threads + thread_position_in_grid.x];
        all ^= four[0] ^ four[1] ^ four[2] ^ four[3];
    }
    y[thread_position_in_grid.x] = all;
}
