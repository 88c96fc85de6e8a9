// Concatenates the rows of up to four arrays. Rows that the grid does not reach are left out.
//
// Grid    (WORDS rounded up to 128, rows). A thread moves one word.
template <int WORDS>
[[kernel]] void join(const device float *a, const constant int *a_shape, const device float *b,
                     const constant int *b_shape, const device float *c,
                     const constant int *c_shape, const device float *d, device float *y,
                     uint3 thread_position_in_grid [[thread_position_in_grid]]) {
    uint word = thread_position_in_grid.x, row = thread_position_in_grid.y;
    uint to_b = uint(a_shape[0]), to_c = to_b + uint(b_shape[0]), to_d = to_c + uint(c_shape[0]);
    const device float *from = row < to_b   ? a + row * WORDS
                               : row < to_c ? b + (row - to_b) * WORDS
                               : row < to_d ? c + (row - to_c) * WORDS
                                            : d + (row - to_d) * WORDS;
    if (word < WORDS) ((device uint *)y)[row * WORDS + word] = ((const device uint *)from)[word];
}
