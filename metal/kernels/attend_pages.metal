// Decode attention, first half: every page at once. attend_merge.metal joins the results.
//
// Grid    (32 for each COUNT heads, pages, tokens). The COUNT heads share a KV head, and its loads.
// Output  [token][head][page][SIZE values, peak, total]. Pages past a token's own come out empty.
#include "softmax.metal"

template <int HEADS, int KV_HEADS, int SIZE, int BITS, int COUNT>
[[kernel]] void attend_pages(const device float *queries, const device uint16_t *pool,
                             const device int32_t *positions, const device int32_t *first_pages,
                             const device int32_t *pages, device float *partials,
                             uint3 thread_position_in_grid [[thread_position_in_grid]],
                             uint3 threads_per_grid [[threads_per_grid]]) {
    uint lane = thread_position_in_grid.x % 32, head = thread_position_in_grid.x / 32 * COUNT;
    uint page = thread_position_in_grid.y, token = thread_position_in_grid.z;
    uint length = uint(positions[token]) + 1;

    bonsai::Softmax<SIZE / 32> results[COUNT];
    uint offsets[COUNT], visible[COUNT];
    UNROLL
    for (uint q = 0; q < COUNT; q++) {
        bonsai::clear(results + q);
        offsets[q] = (token * HEADS + head + q) * SIZE;
        visible[q] = min(length - 64 * page, 64u);
    }
    if (64 * page < length) {
        ulong block =
            ulong(pages[uint(first_pages[token]) + page]) * KV_HEADS + head / (HEADS / KV_HEADS);
        const device uint16_t *keys = pool + block * 128 * bonsai::head_words<BITS, SIZE>();
        bonsai::attend_page<COUNT, BITS, SIZE>(queries, offsets, visible, keys, lane, results);
    }
    UNROLL
    for (uint q = 0; q < COUNT; q++) {
        device float *out =
            partials + ((token * HEADS + head + q) * threads_per_grid.y + page) * (SIZE + 2);
        UNROLL
        for (uint i = 0; i < SIZE / 32; i++) out[32 * i + lane] = results[q].result[i];
        if (lane < 2) out[SIZE + lane] = lane == 0 ? results[q].peak : results[q].total;
    }
}
