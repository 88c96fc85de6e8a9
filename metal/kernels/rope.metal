// Applies the head norms and RoPE to q and k, and encodes k and v for the KV cache.
//
// Grid    (32 for each head of q, k and v, tokens). Lane l holds elements l, l + 32, ...
//         SIZE is a multiple of 64. RoPE applies to only the first ROPE_DIMS elements.
// BITS    16 for f16. In q8 and q4 the grid has no heads of v, since a key's lanes take its value.
// Output  `queries` are scaled by 1 / sqrt(SIZE), and are floats in f16 and otherwise each a Query.
//         `entries` is [token][KV head][16-bit word], as kv_cache.metal or integer_cache.metal
//         encodes them. A scatter then puts each word into the pool at `indexes`.
// GATED   Each query is followed by its gate, which attention reads later.
#include "integer_cache.metal"
#include "kv_cache.metal"

template <int HEADS, int KV_HEADS, int SIZE, int BITS, int GATED, int ROPE_DIMS, int NORMS,
          int EPSILON>
[[kernel]] void rope(const device float *qkv, const device float *q_gain,
                     const device float *k_gain, const device float *rope_table,
                     const device int32_t *table, const constant int *table_shape,
                     device float *queries, device uint16_t *entries, device uint32_t *indexes,
                     uint3 thread_position_in_grid [[thread_position_in_grid]]) {
    using namespace bonsai;
    constexpr uint EACH = SIZE / 32;
    constexpr uint HALF = ROPE_DIMS / 2, ROPE_EACH = (ROPE_DIMS + 31) / 32, GATES = GATED * HEADS;
    threadgroup float before_rope[32 * ROPE_EACH];
    uint lane = thread_position_in_grid.x % 32, head = thread_position_in_grid.x / 32;
    uint token = thread_position_in_grid.y;
    bool is_query = head < HEADS, is_value = head >= HEADS + KV_HEADS;
    const device int32_t *row = table + token * uint(table_shape[1]);
    uint position = uint(row[0]), page = uint(row[1 + position / 64]);

    uint source = token * (HEADS + GATES + 2 * KV_HEADS) + head + min(head, uint(GATES));
    float x[EACH], value[EACH], gains[EACH], cosines[ROPE_EACH], sines[ROPE_EACH];
    float squares[4] = {0.0f, 0.0f, 0.0f, 0.0f};
    UNROLL
    for (uint i = 0; i < EACH; i++) {
        x[i] = qkv[source * SIZE + 32 * i + lane];
        if (BITS < 16 && !is_query) value[i] = qkv[(source + KV_HEADS) * SIZE + 32 * i + lane];
        gains[i] = NORMS ? (is_query ? q_gain : k_gain)[32 * i + lane] : 1.0f;
    }
    UNROLL
    for (uint i = 0; i < ROPE_EACH; i++) {
        cosines[i] = rope_table[token * ROPE_DIMS + (32 * i + lane) % HALF];
        sines[i] = rope_table[token * ROPE_DIMS + (32 * i + lane) % HALF + HALF];
    }
    if (NORMS && !is_value) {
        UNROLL
        for (uint i = 0; i < EACH; i++) squares[i % 4] = fma(x[i], x[i], squares[i % 4]);
        float factor = inverse_rms(squares, SIZE, EPSILON);
        UNROLL
        for (uint i = 0; i < EACH; i++) x[i] = x[i] * factor * gains[i];
    }
    if (!is_value) {
        UNROLL
        for (uint i = 0; i < ROPE_EACH; i++) before_rope[32 * i + lane] = x[i];
        threadgroup_barrier(mem_flags::mem_threadgroup);
        UNROLL
        for (uint i = 0; i < ROPE_EACH; i++) {
            uint at = 32 * i + lane;
            if (at < HALF)
                x[i] = rope_pair(x[i], before_rope[at + HALF], cosines[i], sines[i])[0];
            else if (at < ROPE_DIMS)
                x[i] = rope_pair(before_rope[at - HALF], x[i], cosines[i], sines[i])[1];
        }
    }

    if (is_query) {
        float scale = precise::divide(1.0f, precise::sqrt(float(SIZE)));
        UNROLL
        for (uint i = 0; i < EACH; i++) {
            x[i] *= scale;
            if (BITS == 16) queries[(token * HEADS + head) * SIZE + 32 * i + lane] = x[i];
        }
        if (BITS < 16) store_query(x, lane, (device Query<SIZE> *)queries + token * HEADS + head);
        return;
    }
    uint kv_head = (head - HEADS) % KV_HEADS, part = page * KV_HEADS + kv_head;
    uint entry = token * KV_HEADS + kv_head;
    if (BITS == 16) {
        uint at = (2 * entry + (is_value ? 1 : 0)) * SIZE;
        store_halves<SIZE>(x, is_value, part, position % 64, lane, entries + at, indexes + at);
    } else {
        uint at = entry * 2 * (code_words<BITS, SIZE>() + 2);
        store_entry<BITS, SIZE>(x, value, part, position % 64, lane, entries + at, indexes + at);
    }
}
