// Looks up each token's row in an embedding table.
//
// Grid    (COLUMNS, tokens). A thread writes one value.
#include "matrix.metal"

template <int QTYPE, int COLUMNS>
[[kernel]] void embed(const device int32_t *ids, const device uint32_t *words,
                      const device float16_t *scales, device float *y,
                      uint3 thread_position_in_grid [[thread_position_in_grid]]) {
    using namespace bonsai;
    uint column = thread_position_in_grid.x, token = thread_position_in_grid.y;
    uint row = uint(ids[token]), g = column / 32;
    Quad<QTYPE, COLUMNS> quad = quad_at<QTYPE, COLUMNS>(words, scales, row);
    uint word = word_of(quad, g, column % 32 / fields(QTYPE))[row % 4];
    uint negative = QTYPE == TERNARY ? word_of(quad, g, 1)[row % 4] : 0;
    float value = field<QTYPE>(word, column % fields(QTYPE), negative);
    y[token * COLUMNS + column] = QTYPE < F16 ? scale_of(quad, g)[row % 4] * value : value;
}
