// Prefill attention with the quantizer, tiled over queries: each load of a key or value serves
// COUNT of them, and no partial result goes through memory.
//
// Grid    (32 for each KV head, tiles). A SIMD group walks its tile's pages in order.
// Tiles   Query n of a KV head is head n % SHARED, among those that share it, of token n / SHARED.
//         `tiles` has a (first, last) pair of them for each tile, within one sequence.
#include "softmax.metal"

template <int HEADS, int KV_HEADS, int SIZE, int BITS, int COUNT>
[[kernel]] void attend_prefill(const device float *queries, const device uint16_t *pool,
                               const device int32_t *positions, const device int32_t *first_pages,
                               const device int32_t *pages, const device int32_t *tiles,
                               device uint32_t *groups,
                               uint3 thread_position_in_grid [[thread_position_in_grid]]) {
    constexpr uint SHARED = HEADS / KV_HEADS;
    uint lane = thread_position_in_grid.x % 32, kv_head = thread_position_in_grid.x / 32;
    uint first = uint(tiles[2 * thread_position_in_grid.y]);
    uint last = uint(tiles[2 * thread_position_in_grid.y + 1]);
    const device int32_t *table = pages + first_pages[first / SHARED];

    bonsai::Softmax<SIZE / 32> all[COUNT], page[COUNT];
    uint offsets[COUNT], lengths[COUNT], visible[COUNT];
    UNROLL
    for (uint q = 0; q < COUNT; q++) {
        uint n = min(first + q, last); // A short tile repeats its last query.
        offsets[q] = (n / SHARED * HEADS + kv_head * SHARED + n % SHARED) * SIZE;
        lengths[q] = uint(positions[n / SHARED]) + 1;
        bonsai::clear(all + q);
    }
    for (uint start = 0; start < lengths[COUNT - 1]; start += 64) {
        UNROLL
        for (uint q = 0; q < COUNT; q++) visible[q] = min(lengths[q] - min(start, lengths[q]), 64u);
        ulong block = ulong(table[start / 64]) * KV_HEADS + kv_head;
        const device uint16_t *keys = pool + block * 128 * bonsai::head_words<BITS, SIZE>();
        bonsai::attend_page<COUNT, BITS, SIZE>(queries, offsets, visible, keys, lane, page);
        UNROLL
        for (uint q = 0; q < COUNT; q++)
            if (visible[q] > 0) bonsai::merge(all + q, page + q);
    }
    UNROLL
    for (uint q = 0; q < COUNT; q++)
        if (first + q <= last)
            bonsai::finish(all + q, lane, (device bonsai::Group *)groups + offsets[q] / 32);
}
