// attend_pages.metal for a q8 or q4 KV cache, with the same grid and output.
//
// Lanes   For the scores lane l takes keys l and l + 32. For the result it takes dimensions 4l to
//         4l + 3, and those 128 further on, of which it loads eight blocks at a time.
// Unit    The file that includes this one supplies dot products of four bytes:
//         Four, Element  Four bytes as the unit wants them, and the type of one of the four.
//         Dot            The type of an exact sum.
//         unpacked       Makes a Four of a word's signed bytes.
//         add_dot        Adds a dot product to a sum. The first operand may be UNSIGNED.
#include "integer_cache.metal"

template <int HEADS, int KV_HEADS, int SIZE, int BITS, int COUNT>
[[kernel]] void integer_pages(const device float *queries, const device uint16_t *pool,
                              const device int32_t *table, const constant int *table_shape,
                              device float *partials,
                              uint3 thread_position_in_grid [[thread_position_in_grid]]) {
    using namespace bonsai;
    constexpr uint WORDS = SIZE / 4;
    threadgroup Four query[COUNT * WORDS];
    threadgroup Four weights[COUNT * 16];
    uint lane = thread_position_in_grid.x % 32, head = thread_position_in_grid.x / 32 * COUNT;
    uint token = thread_position_in_grid.y, split = thread_position_in_grid.z;
    uint pages = uint(table_shape[1]) - 1, first = token * HEADS + head;

    const device int32_t *row = table + token * (pages + 1);
    uint visible = visible_keys(uint(row[0]), 64 * split);
    IntegerPage page = integer_page_at<BITS, SIZE>(pool, ulong(row[1 + split]) * KV_HEADS +
                                                             head / (HEADS / KV_HEADS));
    const device Query<SIZE> *own = (const device Query<SIZE> *)queries + first;
    float4 scales = scales_of(page, lane);
    float query_scales[COUNT];
    UNROLL
    for (uint q = 0; q < COUNT; q++) query_scales[q] = own[q].scale;
    UNROLL
    for (uint i = 0; i < COUNT * WORDS; i += 32) {
        uint n = i + lane;
        if (n < COUNT * WORDS) query[n] = unpacked(own[n / WORDS].codes[n % WORDS]);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    Dot dots[COUNT * 2];
    UNROLL
    for (uint i = 0; i < COUNT * 2; i++) dots[i] = 0;
    NO_UNROLL
    for (uint start = 0; start < WORDS && visible > 0; start += 16) {
        uint words[32];
        UNROLL
        for (uint n = 0; n < 32; n++) words[n] = page.keys[64 * start + 32 * n + lane];
        UNROLL
        for (uint n = 0; n < 32; n++) {
            Four key = unpacked(key_bytes<BITS>(words[n]));
            UNROLL
            for (uint q = 0; q < COUNT; q++)
                dots[2 * q + n % 2] =
                    add_dot<false>(query[q * WORDS + start + n / 2], key, dots[2 * q + n % 2]);
        }
    }

    device float *out = partials + (ulong(first) * pages + split) * (SIZE + 2);
    uint stride = pages * (SIZE + 2); // From one head's partial result to the next head's.
    float weight_scales[COUNT];
    UNROLL
    for (uint q = 0; q < COUNT; q++) {
        Softmax softmax;
        float2 both = float2(float(dots[2 * q]), float(dots[2 * q + 1]));
        weight_scales[q] = weigh_dots(both, scales, query_scales[q], visible, lane,
                                      (threadgroup Element *)weights + 64 * q, &softmax);
        if (lane < 2) out[q * stride + SIZE + lane] = lane == 0 ? softmax.peak : softmax.total;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    NO_UNROLL
    for (uint word = lane; word < WORDS; word += 32) {
        Dot sums[COUNT * 4];
        UNROLL
        for (uint i = 0; i < COUNT * 4; i++) sums[i] = 0;
        NO_UNROLL
        for (uint start = 0; 4 * start < visible; start += 8) { // A masked key's weight is 0.
            uint4 blocks[8];
            UNROLL
            for (uint n = 0; n < 8; n++) blocks[n] = page.values[16 * word + start + n];
            UNROLL
            for (uint n = 0; n < 32; n++) {
                uint block = n / 4, i = n % 4;
                Four values = unpacked(value_bytes<BITS>(blocks[block], i / 2)[i % 2]);
                UNROLL
                for (uint q = 0; q < COUNT; q++)
                    sums[4 * q + i] =
                        add_dot<true>(weights[16 * q + start + block], values, sums[4 * q + i]);
            }
        }
        UNROLL
        for (uint i = 0; i < COUNT * 4; i++)
            out[i / 4 * stride + 4 * word + i % 4] = float(sums[i]) * weight_scales[i / 4];
    }
}
