// Looks up each token's row in a packed table; gemv.metal describes the layout.
//
// Grid    (COLUMNS, tokens). A thread writes one value.
template <int BITS, int COLUMNS>
[[kernel]] void embed(const device int32_t *ids, const device uint32_t *signs,
                      const device float16_t *scales, device float *y,
                      uint3 thread_position_in_grid [[thread_position_in_grid]]) {
    uint column = thread_position_in_grid.x, token = thread_position_in_grid.y;
    uint tile = uint(ids[token]) / 16, row = uint(ids[token]) % 16;
    const device uint32_t *words = signs + (tile * (COLUMNS / 32) + column / 32) * BITS * 16 + row;
    int first = int((words[0] >> (column % 32)) & 1);
    int last = int((words[(BITS - 1) * 16] >> (column % 32)) & 1);
    float scale = float(scales[(tile * (COLUMNS / 128) + column / 128) * 16 + row]);
    y[token * COLUMNS + column] = scale * float(BITS == 1 ? 2 * first - 1 : first - 2 * last);
}
