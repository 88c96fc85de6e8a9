// An encoder's attention, in which every query sees every key. All of it is float32.
//
// Grid    (128 for each 16 * COUNT queries, HEADS). A threadgroup walks the keys in pages of 64, so
//         no score goes through device memory.
// Layout  `queries` and y are [row][head][SIZE], and `entries` is [row][key, value][head][SIZE].
//         SIZE is a multiple of 8, and 128 at most.
// Method  Both products are as in float_tiles.metal, with the queries on the left. So a line has
//         COUNT queries, and each of its places has an eighth of their keys and of their results.
#include "float_tiles.metal"
#include "softmax.metal"

namespace bonsai {

// As `weigh`, in place, where eight lanes share a query. Lane p has keys p, p + 8, and so on.
inline Softmax weigh_eighth(thread float *scores, uint visible, uint place) {
    float peak = -INFINITY;
    UNROLL
    for (uint i = 0; i < 8; i++) {
        if (8 * i + place >= visible) scores[i] = -INFINITY;
        peak = fmax(peak, scores[i]);
    }
    UNROLL
    for (uint i = 0; i < 3; i++) peak = fmax(peak, simd_shuffle_xor(peak, ushort(1 << i)));
    UNROLL
    for (uint i = 0; i < 8; i++) scores[i] = exponential(scores[i] - peak);
    float even = (scores[0] + scores[4]) + (scores[2] + scores[6]);
    float odd = (scores[1] + scores[5]) + (scores[3] + scores[7]);
    return {peak, tree_sum<8>(even + odd)};
}

// Stages 16 values from row `first` on, as [four rows][dimension].
template <int SIZE>
inline void stage_values(const device float *values, uint stride, uint first, uint last, uint tid,
                         threadgroup float4 *stage) {
    for (uint i = tid; i < 4 * SIZE; i += 128) {
        float4 four;
        UNROLL
        for (uint n = 0; n < 4; n++)
            four[n] = values[min(first + i / SIZE * 4 + n, last) * stride + i % SIZE];
        stage[i] = four;
    }
}

} // namespace bonsai

template <int HEADS, int SIZE, int COUNT>
[[kernel]] void attend_full(const device float *queries, const constant int *queries_shape,
                            const device float *entries, const constant int *entries_shape,
                            device float *y,
                            uint3 threadgroup_position_in_grid [[threadgroup_position_in_grid]],
                            uint thread_index_in_threadgroup [[thread_index_in_threadgroup]]) {
    using namespace bonsai;
    constexpr uint QUERIES = 16 * COUNT, WIDTH = HEADS * SIZE, EACH = SIZE / 8;
    // Slices of the queries and the keys, and then a page's weights and a slice of its values.
    constexpr uint FOR_SCORES = 8 * (QUERIES + 64), FOR_RESULTS = 16 * QUERIES + 4 * SIZE;
    threadgroup float4 stage[FOR_SCORES > FOR_RESULTS ? FOR_SCORES : FOR_RESULTS];
    threadgroup float4 *staged_keys = stage + 8 * QUERIES;
    threadgroup float4 *staged_values = stage + 16 * QUERIES;
    uint tid = thread_index_in_threadgroup, line = tid / 8, place = tid % 8;
    uint head_start = threadgroup_position_in_grid.y * SIZE;
    FloatRows own = {(const device float4 *)(queries + head_start), WIDTH / 4,
                     threadgroup_position_in_grid.x * QUERIES, uint(queries_shape[0]) - 1};
    FloatRows keys = {(const device float4 *)(entries + head_start), 2 * WIDTH / 4, 0,
                      uint(entries_shape[0]) - 1};
    const device float *values = entries + WIDTH + head_start;

    Softmax all[COUNT];
    float results[COUNT * EACH];
    UNROLL
    for (uint q = 0; q < COUNT; q++) {
        all[q].peak = -INFINITY;
        all[q].total = 0.0f;
    }
    UNROLL
    for (uint i = 0; i < COUNT * EACH; i++) results[i] = 0.0f;

    NO_UNROLL
    for (; keys.first <= keys.last; keys.first += 64) {
        float scores[COUNT * 8];
        UNROLL
        for (uint i = 0; i < COUNT * 8; i++) scores[i] = 0.0f;
        NO_UNROLL
        for (uint start = 0; start < SIZE / 4; start += 8) {
            uint count = min(uint(SIZE / 4) - start, 8u);
            stage_rows<QUERIES>(own, start, count, tid, stage);
            stage_rows<64>(keys, start, count, tid, staged_keys);
            threadgroup_barrier(mem_flags::mem_threadgroup);
            extend_chains<COUNT, 8>(stage, staged_keys, count, tid, scores);
            threadgroup_barrier(mem_flags::mem_threadgroup);
        }

        uint visible = visible_keys(keys.last, keys.first);
        float2 share[COUNT];
        UNROLL
        for (uint q = 0; q < COUNT; q++) {
            Softmax page = weigh_eighth(scores + 8 * q, visible, place);
            share[q] = absorb(all + q, page);
            UNROLL
            for (uint i = 0; i < 8; i++) {
                uint four = (2 * i + place / 4) * QUERIES + 16 * q + line;
                ((threadgroup float *)stage)[4 * four + place % 4] = scores[8 * q + i];
            }
        }

        float added[COUNT * EACH];
        UNROLL
        for (uint i = 0; i < COUNT * EACH; i++) added[i] = 0.0f;
        NO_UNROLL
        for (uint done = 0; done < visible; done += 16) {
            stage_values<SIZE>(values, 2 * WIDTH, keys.first + done, keys.last, tid, staged_values);
            threadgroup_barrier(mem_flags::mem_threadgroup);
            extend_chains<COUNT, EACH>(stage + done / 4 * QUERIES, staged_values, 4, tid, added);
            threadgroup_barrier(mem_flags::mem_threadgroup);
        }
        UNROLL
        for (uint i = 0; i < COUNT * EACH; i++)
            results[i] = merged(results[i], added[i], share[i / EACH]);
    }

    UNROLL
    for (uint q = 0; q < COUNT; q++) {
        uint row = own.first + 16 * q + line;
        if (row > own.last) continue;
        float factor = precise::divide(1.0f, all[q].total);
        UNROLL
        for (uint i = 0; i < EACH; i++)
            y[row * WIDTH + head_start + 8 * i + place] = results[q * EACH + i] * factor;
    }
}
