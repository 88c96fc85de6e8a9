// Attention for long spans in f16, written as Groups. No partial result goes through device memory.
//
// Grid    (128 for each KV head, tiles). A threadgroup walks its tile's pages in order, and each of
//         its four SIMD groups has COUNT of the tile's queries, which is 8 at most.
// Tiles   Query n of a KV head is head n % SHARED, among those that share it, of token n / SHARED.
//         `tiles` has a (first, last) pair of queries for each tile, within one sequence.
// Method  The threadgroup decodes a page once, a slice at a time, into 16 kB of floats: 64
//         dimensions of the keys, or SLICE values beside the weights.
#include "kv_cache.metal"

template <int HEADS, int KV_HEADS, int SIZE, int GATED, int COUNT, int FORMAT>
[[kernel]] void attend_prefill(const device float *queries, const device uint16_t *pool,
                               const device int32_t *table, const constant int *table_shape,
                               const device int32_t *tiles, const device float *qkv,
                               device float *y,
                               uint3 threadgroup_position_in_grid [[threadgroup_position_in_grid]],
                               uint thread_index_in_threadgroup [[thread_index_in_threadgroup]]) {
    using namespace bonsai;
    constexpr uint SHARED = HEADS / KV_HEADS, EACH = SIZE / 32;
    constexpr uint SLICE = SIZE <= 128 ? 16 : 8; // SIZE is 256 at most.
    threadgroup float4 stage[1024];
    uint tid = thread_index_in_threadgroup, lane = tid % 32, simd_gid = tid / 32;
    threadgroup float4 *weights = stage + 512 + simd_gid * COUNT * 16;

    uint kv_head = threadgroup_position_in_grid.x, width = uint(table_shape[1]);
    uint first = uint(tiles[2 * threadgroup_position_in_grid.y]) + simd_gid * COUNT;
    uint last = uint(tiles[2 * threadgroup_position_in_grid.y + 1]);
    const device int32_t *row = table + last / SHARED * width;
    uint last_position = uint(row[0]);

    Softmax all[COUNT];
    float results[COUNT * EACH];
    uint offsets[COUNT], positions[COUNT];
    UNROLL
    for (uint q = 0; q < COUNT; q++) {
        uint n = min(first + q, last); // A short tile repeats its last query.
        offsets[q] = head_of<HEADS, KV_HEADS>(n, kv_head) * SIZE;
        positions[q] = last_position - (last / SHARED - n / SHARED);
        all[q].peak = -INFINITY;
        all[q].total = 0.0f;
    }
    UNROLL
    for (uint i = 0; i < COUNT * EACH; i++) results[i] = 0.0f;

    NO_UNROLL
    for (uint start = 0; start <= last_position; start += 64) {
        Page<SIZE> page = page_at<SIZE>(pool, ulong(row[1 + start / 64]) * KV_HEADS + kv_head);
        // A SIMD group with nothing to see only helps with the staging.
        uint seen = first <= last ? visible_keys(positions[COUNT - 1], start) : 0;

        float2 scores[COUNT];
        UNROLL
        for (uint q = 0; q < COUNT; q++) scores[q] = float2(0.0f);
        NO_UNROLL
        for (uint slice = 0; slice < SIZE / 64; slice++) {
            Key key;
            load(page, tid % 64, 2 * slice + tid / 64, &key);
            threadgroup_barrier(mem_flags::mem_threadgroup);
            UNROLL
            for (uint i = 0; i < 8; i++)
                stage[(tid / 64 * 8 + i) * 64 + tid % 64] = decode_four(&key, 4 * i);
            threadgroup_barrier(mem_flags::mem_threadgroup);
            NO_UNROLL
            for (uint i = 0; i < 16 && seen > 0; i++) {
                float4 low = stage[64 * i + lane], high = stage[64 * i + lane + 32];
                UNROLL
                for (uint q = 0; q < COUNT; q++) {
                    float4 four = ((const device float4 *)(queries + offsets[q]))[16 * slice + i];
                    scores[q] =
                        float2(chain(four, low, scores[q][0]), chain(four, high, scores[q][1]));
                }
            }
        }

        threadgroup_barrier(mem_flags::mem_threadgroup);
        float2 share[COUNT];
        float added[COUNT * EACH];
        UNROLL
        for (uint q = 0; q < COUNT; q++) {
            if (seen == 0) continue;
            Softmax softmax;
            float2 own = weigh(scores[q], visible_keys(positions[q], start), lane, &softmax);
            share_weights(own, lane, (threadgroup float *)weights + 64 * q);
            share[q] = absorb(all + q, softmax);
        }
        UNROLL
        for (uint i = 0; i < COUNT * EACH; i++) added[i] = 0.0f;

        NO_UNROLL
        for (uint done = 0; done < visible_keys(last_position, start); done += SLICE) {
            Value<SIZE> values[4];
            UNROLL
            for (uint n = 0; n < 4; n++)
                load(page, done + 4 * simd_gid % SLICE + n, lane, values + n);
            if (done > 0) threadgroup_barrier(mem_flags::mem_threadgroup);
            UNROLL
            for (uint i = 0; i < EACH; i++)
                if (4 * simd_gid < SLICE)
                    stage[simd_gid * SIZE + 32 * i + lane] = decode_four(values, i);
            threadgroup_barrier(mem_flags::mem_threadgroup);
            NO_UNROLL
            for (uint n = 0; n < SLICE / 4 && done + 4 * n < seen; n++) {
                float4 four[EACH];
                UNROLL
                for (uint i = 0; i < EACH; i++) four[i] = stage[n * SIZE + 32 * i + lane];
                add_values<COUNT, EACH>(weights + done / 4 + n, four, added);
            }
        }
        if (seen == 0) continue;
        UNROLL
        for (uint i = 0; i < COUNT * EACH; i++)
            results[i] = merged(results[i], added[i], share[i / EACH]);
    }

    UNROLL
    for (uint q = 0; q < COUNT; q++) {
        if (first + q > last) continue;
        float factor = precise::divide(1.0f, all[q].total);
        UNROLL
        for (uint i = 0; i < EACH; i++) results[q * EACH + i] *= factor;
        emit_head<HEADS, KV_HEADS, SIZE, GATED, FORMAT>(results + q * EACH, offsets[q], lane, qkv,
                                                        y);
    }
}
