// Split attention, first half: attends to each f16 KV page apart, as flash-decoding does.
// attend_merge.metal merges the partial results. The two serve decode and other short spans.
//
// Grid    (32 for each COUNT heads, tokens, pages). The COUNT heads share a KV head, and its loads.
// Method  There are few threads, so the time is in waiting for memory. The order of the fmas is
//         fixed, but not that of the loads, which go in blocks of 32 dimensions or AHEAD values.
// Output  [token][head][page][SIZE values, peak, total]. Pages past a token's own come out empty.
#include "kv_cache.metal"

template <int HEADS, int KV_HEADS, int SIZE, int COUNT>
[[kernel]] void attend_pages(const device float *queries, const device uint16_t *pool,
                             const device int32_t *table, const constant int *table_shape,
                             device float *partials,
                             uint3 thread_position_in_grid [[thread_position_in_grid]]) {
    using namespace bonsai;
    constexpr uint EACH = SIZE / 32, AHEAD = SIZE <= 128 ? 16 : 8;
    threadgroup float4 query[COUNT * SIZE / 4];
    threadgroup float4 weights[COUNT * 16];
    uint lane = thread_position_in_grid.x % 32, head = thread_position_in_grid.x / 32 * COUNT;
    uint token = thread_position_in_grid.y, split = thread_position_in_grid.z;
    uint pages = uint(table_shape[1]) - 1, first = token * HEADS + head;

    const device int32_t *row = table + token * (pages + 1);
    uint visible = visible_keys(uint(row[0]), 64 * split);
    Page<SIZE> page =
        page_at<SIZE>(pool, ulong(row[1 + split]) * KV_HEADS + head / (HEADS / KV_HEADS));
    UNROLL
    for (uint i = 0; i < COUNT * EACH; i++)
        ((threadgroup float *)query)[32 * i + lane] = queries[first * SIZE + 32 * i + lane];
    threadgroup_barrier(mem_flags::mem_threadgroup);

    float2 scores[COUNT];
    UNROLL
    for (uint q = 0; q < COUNT; q++) scores[q] = float2(0.0f);
    NO_UNROLL
    for (uint block = 0; block < EACH && visible > 0; block++) {
        Key keys[2];
        load(page, lane, block, keys);
        load(page, lane + 32, block, keys + 1);
        UNROLL
        for (uint i = 0; i < 8; i++) {
            float4 low = decode_four(keys, 4 * i), high = decode_four(keys + 1, 4 * i);
            UNROLL
            for (uint q = 0; q < COUNT; q++) {
                float4 four = query[q * SIZE / 4 + 8 * block + i];
                scores[q] = float2(chain(four, low, scores[q][0]), chain(four, high, scores[q][1]));
            }
        }
    }

    Softmax softmax[COUNT];
    UNROLL
    for (uint q = 0; q < COUNT; q++)
        share_weights(weigh(scores[q], visible, lane, softmax + q), lane,
                      (threadgroup float *)weights + 64 * q);
    threadgroup_barrier(mem_flags::mem_threadgroup);

    float results[COUNT * EACH];
    UNROLL
    for (uint i = 0; i < COUNT * EACH; i++) results[i] = 0.0f;
    NO_UNROLL
    for (uint start = 0; start < visible; start += AHEAD) { // A masked key's weight is 0.
        Value<SIZE> values[AHEAD];
        UNROLL
        for (uint n = 0; n < AHEAD; n++) load(page, start + n, lane, values + n);
        UNROLL
        for (uint n = 0; n < AHEAD; n += 4) {
            float4 four[EACH];
            UNROLL
            for (uint i = 0; i < EACH; i++) four[i] = decode_four(values + n, i);
            add_values<COUNT, EACH>(weights + (start + n) / 4, four, results);
        }
    }

    UNROLL
    for (uint q = 0; q < COUNT; q++) {
        device float *out = partials + (ulong(first + q) * pages + split) * (SIZE + 2);
        UNROLL
        for (uint i = 0; i < EACH; i++) out[32 * i + lane] = results[q * EACH + i];
        if (lane < 2) out[SIZE + lane] = lane == 0 ? softmax[q].peak : softmax[q].total;
    }
}
