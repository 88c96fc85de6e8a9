// Attention over one page of keys, and the merging of pages: what decode and prefill share.
//
// A SIMD group serves COUNT queries. For the scores lane l holds keys l and l + 32, and for the
// result dimensions l, l + 32, ..., so that no sum crosses lanes. The weights pass between the two
// layouts through threadgroup memory, as [query][64 keys].
//
// `table` has a row for each token: its position, then its sequence's page numbers.
#include "kv_cache.metal"
#include "groups.metal"

namespace bonsai {

// Counts the keys from `start` on that a query at `position` sees, up to a page's 64.
inline uint visible_keys(uint position, uint start) {
    return position < start ? 0 : min(position + 1 - start, 64u);
}

// Adds a dot product of four to `sum`, in a fixed order.
inline float chain(float4 a, float4 b, float sum) {
    return fma(a[3], b[3], fma(a[2], b[2], fma(a[1], b[1], fma(a[0], b[0], sum))));
}

// The state of an online softmax: the highest score, and the sum of exp(score - peak).
struct Softmax {
    float peak, total;
};

// Turns a query's scores into weights.
inline void weigh(float2 scores, uint visible, uint lane, threadgroup float *weights,
                  thread Softmax *softmax) {
    float low = lane < visible ? scores[0] : -INFINITY;
    float high = lane + 32 < visible ? scores[1] : -INFINITY;
    float peak = simd_max(fmax(low, high));
    weights[lane] = low = exponential(low - peak);
    weights[lane + 32] = high = exponential(high - peak);
    softmax->peak = peak;
    softmax->total = tree_sum(low + high);
}

// Adds four keys' values, given as [dimension], to results [query][dimension].
template <int COUNT, int EACH>
inline void add_values(const threadgroup float4 *weights, const thread float4 *values,
                       thread float *results) {
    UNROLL
    for (uint q = 0; q < COUNT; q++) {
        float4 four = weights[16 * q];
        UNROLL
        for (uint i = 0; i < EACH; i++)
            results[q * EACH + i] = chain(four, values[i], results[q * EACH + i]);
    }
}

// Dimension `i` of four values.
template <int QTYPE, int SIZE>
inline float4 decode_four(const thread Value<QTYPE, SIZE> *at, uint i) {
    return float4(decode(at, i), decode(at + 1, i), decode(at + 2, i), decode(at + 3, i));
}

// Dimensions `i` to `i + 3` of a key.
template <int QTYPE> inline float4 decode_four(const thread Key<QTYPE> *key, uint i) {
    return float4(decode(key, i), decode(key, i + 1), decode(key, i + 2), decode(key, i + 3));
}

// Returns the factors that rescale the pages so far, and the next page, to their common peak.
inline float2 shares(float peak_so_far, float page_peak) {
    float peak = fmax(peak_so_far, page_peak);
    return float2(exponential(peak_so_far - peak), exponential(page_peak - peak));
}

inline float merged(float so_far, float page, float2 share) {
    return fma(page, share[1], so_far * share[0]);
}

// The gate of the result at [token][head][dimension]. In `qkv`, each query is followed by its gate.
template <int HEADS, int KV_HEADS, int SIZE>
inline float gate_of(const device float *qkv, uint at) {
    uint head = at / SIZE, token = head / HEADS;
    return qkv[(2 * (token * KV_HEADS + head) + 1) * SIZE + at % SIZE];
}

} // namespace bonsai
