// Attention over one page of keys, and the merging of pages: what decode and prefill share.
#include "common.metal"
#include "cache.metal"

namespace bonsai {

// One query's softmax over some keys. Lane l holds dimensions l, l + 32, ... of the result.
template <int EACH> struct Softmax {
    float peak, total, result[EACH];
};

// COUNT queries, at `queries + offsets[q]`, against one page, of whose keys each sees `visible[q]`.
// Lanes hold keys l and l + 32 for the scores, and dimensions for the values.
template <int COUNT, int BITS, int SIZE>
inline void attend_page(const device float *queries, const thread uint *offsets,
                        const thread uint *visible, const device uint16_t *keys, uint lane,
                        thread Softmax<SIZE / 32> *out) {
    float2 weights[COUNT];
    UNROLL
    for (uint q = 0; q < COUNT; q++) weights[q] = float2(0.0f);
    for (uint i = 0; i < SIZE; i++) {
        float2 pair = float2(cached<BITS, SIZE>(keys + lane, 64, i),
                             cached<BITS, SIZE>(keys + lane + 32, 64, i));
        UNROLL
        for (uint q = 0; q < COUNT; q++)
            weights[q] = fma(float2(queries[offsets[q] + i]), pair, weights[q]);
    }

    uint most = 0;
    UNROLL
    for (uint q = 0; q < COUNT; q++) {
        float low = lane < visible[q] ? weights[q].x : -INFINITY;
        float high = lane + 32 < visible[q] ? weights[q].y : -INFINITY;
        float peak = simd_max(fmax(low, high));
        weights[q] = float2(exponential(low - peak), exponential(high - peak));
        out[q].peak = peak;
        out[q].total = tree_sum(weights[q].x + weights[q].y);
        UNROLL
        for (uint i = 0; i < SIZE / 32; i++) out[q].result[i] = 0.0f;
        most = max(most, visible[q]);
    }

    for (uint key = 0; key < most; key++) {
        const device uint16_t *head = keys + (64 + key) * head_words<BITS, SIZE>();
        float values[SIZE / 32];
        UNROLL
        for (uint i = 0; i < SIZE / 32; i++) values[i] = cached<BITS, SIZE>(head, 1, 32 * i + lane);
        UNROLL
        for (uint q = 0; q < COUNT; q++) {
            float weight = simd_shuffle(key < 32 ? weights[q].x : weights[q].y, ushort(key % 32));
            UNROLL
            for (uint i = 0; i < SIZE / 32; i++)
                out[q].result[i] = fma(weight, values[i], out[q].result[i]);
        }
    }
}

template <int EACH> inline void clear(thread Softmax<EACH> *s) {
    s->peak = -INFINITY;
    s->total = 0.0f;
    UNROLL
    for (uint i = 0; i < EACH; i++) s->result[i] = 0.0f;
}

template <int EACH> inline void merge(thread Softmax<EACH> *s, const thread Softmax<EACH> *page) {
    float peak = fmax(s->peak, page->peak);
    float old_share = exponential(s->peak - peak), new_share = exponential(page->peak - peak);
    s->peak = peak;
    s->total = fma(page->total, new_share, s->total * old_share);
    UNROLL
    for (uint i = 0; i < EACH; i++)
        s->result[i] = fma(page->result[i], new_share, s->result[i] * old_share);
}

template <int EACH>
inline void finish(const thread Softmax<EACH> *s, uint lane, device Group *groups) {
    float factor = precise::divide(1.0f, s->total);
    UNROLL
    for (uint i = 0; i < EACH; i++) quantize(s->result[i] * factor, lane, groups + i);
}

} // namespace bonsai
