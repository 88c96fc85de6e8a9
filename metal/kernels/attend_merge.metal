// Decode attention, second half: merges a head's pages in order, and quantizes the result.
//
// Grid    (HEADS * SIZE, tokens). A thread takes one dimension of one head.
#include "softmax.metal"

template <int HEADS, int SIZE>
[[kernel]] void attend_merge(const device float *partials, const constant int *partials_shape,
                             const device int32_t *positions, device uint32_t *groups,
                             uint3 thread_position_in_grid [[thread_position_in_grid]]) {
    uint token = thread_position_in_grid.y, at = token * HEADS * SIZE + thread_position_in_grid.x;
    const device float *from = partials + at / SIZE * uint(partials_shape[2]) * (SIZE + 2);
    bonsai::Softmax<1> all, page;
    bonsai::clear(&all);
    for (int start = 0; start <= positions[token]; start += 64, from += SIZE + 2) {
        page.result[0] = from[at % SIZE];
        page.peak = from[SIZE];
        page.total = from[SIZE + 1];
        bonsai::merge(&all, &page);
    }
    bonsai::finish(&all, at % 32, (device bonsai::Group *)groups + at / 32);
}
