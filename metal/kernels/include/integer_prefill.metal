// attend_prefill.metal for a q8 or q4 KV cache, with the same grid and tiles of 32 queries.
//
// Method  Both products are cut into pieces of 16 rows by all 32 queries by a depth of 64. A SIMD
//         group's rows are 16 keys, or 16 dimensions of the values, so no other group needs them,
//         and they go straight from the page to the unit. The sums then pass through threadgroup
//         memory to the SIMD group that owns their query, in the lanes of softmax.metal.
// Lanes   A unit gives each lane a line from 0 to 7 and a place from 0 to 3. The lane brings rows
//         2 * line and 2 * line + 1, each as the 16 signed bytes from depth 16 * place on. Its
//         sums[4 * j + 2 * r + e] is that of its row r with query 8 * j + 2 * place + e.
// Unit    The file that includes this one supplies:
//         Dot                The type of an exact sum.
//         line_of, place_of  A lane's line and place.
//         add_products       Adds one piece to the sums. Its second operand is [32 queries][64
//                            bytes], which may be UNSIGNED. All 32 lanes call it together.
#include "integer_cache.metal"

namespace bonsai {

// The floats from one query's 64 sums to the next's. The spare four spread a store over all banks.
enum { DOTS_APART = 68 };

// A lane's two keys, the first at `position`, in the 16 dimensions from 4 * `word` on.
template <int BITS>
inline void load_keys(const thread IntegerPage &page, uint word, uint position,
                      thread uint4 *rows) {
    UNROLL
    for (uint k = 0; k < 4; k++) {
        uint2 both = *(const device uint2 *)(page.keys + 64 * (word + k) + position);
        UNROLL
        for (uint r = 0; r < 2; r++) rows[r][k] = key_bytes<BITS>(both[r]);
    }
}

// A lane's two dimensions of the values, from `dimension` on, at 16 positions.
template <int BITS>
inline void load_values(const thread IntegerPage &page, uint dimension, uint place,
                        thread uint4 *rows) {
    UNROLL
    for (uint k = 0; k < 4; k++) {
        uint4 block = page.values[dimension / 4 * 16 + 4 * place + k];
        uint2 both = value_bytes<BITS>(block, dimension / 2 % 2);
        UNROLL
        for (uint r = 0; r < 2; r++) rows[r][k] = both[r];
    }
}

// Writes a lane's sums to [query][row], given the place of its first sum, and clears them.
inline void pass_on(thread Dot *sums, threadgroup float *first) {
    UNROLL
    for (uint i = 0; i < 16; i++) {
        first[(i / 4 * 8 + i % 2) * DOTS_APART + i / 2 % 2] = float(sums[i]);
        sums[i] = 0;
    }
}

} // namespace bonsai

template <int HEADS, int KV_HEADS, int SIZE, int BITS, int GATED, int FORMAT>
[[kernel]] void integer_prefill(const device float *queries, const device uint16_t *pool,
                                const device int32_t *table, const constant int *table_shape,
                                const device int32_t *tiles, const device float *qkv,
                                device float *y,
                                uint3 threadgroup_position_in_grid [[threadgroup_position_in_grid]],
                                uint thread_index_in_threadgroup [[thread_index_in_threadgroup]]) {
    using namespace bonsai;
    constexpr uint SHARED = HEADS / KV_HEADS, EACH = SIZE / 32, SLICES = SIZE / 64;
    threadgroup uint4 codes[SLICES * 128]; // [64 dimensions][query][64 bytes]
    threadgroup uint4 weights[128];        // [query][64 bytes]
    threadgroup float dots[32 * DOTS_APART];
    threadgroup float query_scales[32];
    // A query's peak and total for a page, which become its two shares of the merge. Third is its
    // weights' scale. With heads of 256, registers have no room for these.
    threadgroup float4 factors[32];
    uint tid = thread_index_in_threadgroup, lane = tid % 32, own = tid / 32 * 8;
    uint place = place_of(lane), first_row = tid / 32 * 16 + 2 * line_of(lane);
    threadgroup float *first_sum = dots + 2 * place * DOTS_APART + first_row;

    uint kv_head = threadgroup_position_in_grid.x, width = uint(table_shape[1]);
    uint first = uint(tiles[2 * threadgroup_position_in_grid.y]);
    uint last = uint(tiles[2 * threadgroup_position_in_grid.y + 1]);
    const device int32_t *row = table + last / SHARED * width;
    uint last_position = uint(row[0]);

    // Four threads fetch each query. A short tile repeats its last query.
    const device Query<SIZE> *query = (const device Query<SIZE> *)queries +
                                      head_of<HEADS, KV_HEADS>(min(first + tid / 4, last), kv_head);
    UNROLL
    for (uint i = 0; i < 4 * SLICES; i++)
        ((threadgroup uint *)codes)[i / 4 * 512 + 4 * tid + i % 4] =
            query->codes[i / 4 * 16 + tid % 4 * 4 + i % 4];
    if (tid % 4 == 0) query_scales[tid / 4] = query->scale;
    threadgroup_barrier(mem_flags::mem_threadgroup);

    Softmax all = {-INFINITY, 0.0f}; // Lane q has that of the SIMD group's query q.
    float results[8 * EACH];
    Dot sums[16];
    UNROLL
    for (uint i = 0; i < 8 * EACH; i++) results[i] = 0.0f;
    UNROLL
    for (uint i = 0; i < 16; i++) sums[i] = 0;

    NO_UNROLL
    for (uint start = 0; start <= last_position; start += 64) {
        IntegerPage page =
            integer_page_at<BITS, SIZE>(pool, ulong(row[1 + start / 64]) * KV_HEADS + kv_head);
        float4 scales = scales_of(page, lane);
        uint4 rows[2];
        NO_UNROLL
        for (uint slice = 0; slice < SLICES; slice++) {
            load_keys<BITS>(page, 16 * slice + 4 * place, first_row, rows);
            add_products<false>(rows, codes + 128 * slice, lane, sums);
        }
        threadgroup_barrier(mem_flags::mem_threadgroup); // The last page's sums have been read.
        pass_on(sums, first_sum);
        threadgroup_barrier(mem_flags::mem_threadgroup);

        NO_UNROLL
        for (uint q = own; q < own + 8; q++) {
            uint position = last_position - (last / SHARED - min(first + q, last) / SHARED);
            float2 both = float2(dots[q * DOTS_APART + lane], dots[q * DOTS_APART + lane + 32]);
            Softmax softmax;
            float scale = weigh_dots(both, scales, query_scales[q], visible_keys(position, start),
                                     lane, (threadgroup uchar *)weights + 64 * q, &softmax);
            if (lane == 0) factors[q] = float4(softmax.peak, softmax.total, scale, 0.0f);
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);
        if (lane < 8) {
            float4 found = factors[own + lane];
            Softmax latest = {found[0], found[1]};
            factors[own + lane] = float4(absorb(&all, latest), float2(found[2]));
        }

        UNROLL
        for (uint slice = 0; slice < SLICES; slice++) {
            load_values<BITS>(page, 64 * slice + first_row, place, rows);
            threadgroup_barrier(mem_flags::mem_threadgroup);
            add_products<true>(rows, weights, lane, sums);
            pass_on(sums, first_sum);
            threadgroup_barrier(mem_flags::mem_threadgroup);
            UNROLL
            for (uint n = 0; n < 16; n++) {
                uint q = own + n / 2, i = n / 2 * EACH + 2 * slice + n % 2;
                float4 factor = factors[q];
                float added = dots[q * DOTS_APART + 32 * (n % 2) + lane] * factor[2];
                results[i] = merged(results[i], added, float2(factor[0], factor[1]));
            }
        }
    }

    UNROLL
    for (uint q = 0; q < 8; q++) {
        if (first + own + q > last) continue;
        thread float *result = results + q * EACH;
        float factor = precise::divide(1.0f, simd_broadcast(all.total, ushort(q)));
        UNROLL
        for (uint i = 0; i < EACH; i++) result[i] *= factor;
        unrotate_head<SIZE>(result, lane);
        uint at = head_of<HEADS, KV_HEADS>(first + own + q, kv_head) * SIZE;
        emit_head<HEADS, KV_HEADS, SIZE, GATED, FORMAT>(result, at, lane, qkv, y);
    }
}
