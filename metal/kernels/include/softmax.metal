// The softmax of one page, and the merging of pages: what all the attention kernels share.
//
// A SIMD group takes a query at a time. Lane l holds the scores of keys l and l + 32.
//
// `table` has a row for each token: its position, then its sequence's page numbers.
#include "groups.metal"

namespace bonsai {

// Counts the keys from `start` on that a query at `position` sees, up to a page's 64.
inline uint visible_keys(uint position, uint start) {
    return position < start ? 0 : min(position + 1 - start, 64u);
}

// The state of an online softmax: the highest score, and the sum of exp(score - peak).
struct Softmax {
    float peak, total;
};

// Turns a query's scores into weights.
inline float2 weigh(float2 scores, uint visible, uint lane, thread Softmax *softmax) {
    float low = lane < visible ? scores[0] : -INFINITY;
    float high = lane + 32 < visible ? scores[1] : -INFINITY;
    float peak = simd_max(fmax(low, high));
    low = exponential(low - peak);
    high = exponential(high - peak);
    softmax->peak = peak;
    softmax->total = tree_sum(low + high);
    return float2(low, high);
}

// Returns the factors that rescale the pages so far, and the next page, to their common peak.
inline float2 shares(float peak_so_far, float page_peak) {
    float peak = fmax(peak_so_far, page_peak);
    return float2(exponential(peak_so_far - peak), exponential(page_peak - peak));
}

inline float merged(float so_far, float page, float2 share) {
    return fma(page, share[1], so_far * share[0]);
}

// Merges a page's softmax into that of the pages so far, and returns their shares.
inline float2 absorb(thread Softmax *all, const thread Softmax &page) {
    float2 share = shares(all->peak, page.peak);
    all->peak = fmax(all->peak, page.peak);
    all->total = merged(all->total, page.total, share);
    return share;
}

// The index in [token][head] of a KV head's query n, as attend_prefill.metal numbers them.
template <int HEADS, int KV_HEADS> inline uint head_of(uint n, uint kv_head) {
    constexpr uint SHARED = HEADS / KV_HEADS;
    return n / SHARED * HEADS + kv_head * SHARED + n % SHARED;
}

// The gate of the result at [token][head][dimension]. In `qkv`, each query is followed by its gate.
template <int HEADS, int KV_HEADS, int SIZE>
inline float gate_of(const device float *qkv, uint at) {
    uint head = at / SIZE, token = head / HEADS;
    return qkv[(2 * (token * KV_HEADS + head) + 1) * SIZE + at % SIZE];
}

// Gates and writes the head's result that starts at `at`. Lane l brings dimensions l, l + 32, ...
template <int HEADS, int KV_HEADS, int SIZE, int GATED, int FORMAT>
inline void emit_head(const thread float *result, uint at, uint lane, const device float *qkv,
                      device float *y) {
    UNROLL
    for (uint i = 0; i < SIZE / 32; i++) {
        float x = result[i];
        if (GATED) x = times_sigmoid(x, gate_of<HEADS, KV_HEADS, SIZE>(qkv, at + 32 * i + lane));
        emit(x, lane, (device Group<FORMAT> *)y + at / 32 + i);
    }
}

} // namespace bonsai
