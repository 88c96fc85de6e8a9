// A group of queries, and their softmax over one KV page, in any precision.
//
// A page takes three stages: scores, their softmax, and a weighted sum of the values. The first and
// the last are in float_pages.h for f16, and in integer_pages.h for q8 and q4.
#pragma once

// Queries of one sequence and one KV head.
typedef struct {
    size_t count, size, kv_head;
    size_t token;                // The first query's.
    size_t pages;                // How many any query sees.
    size_t lengths[MAX_QUERIES]; // Keys that each query sees.
    union {
        _Alignas(64) float floats[MAX_QUERIES][MAX_HEAD + 16]; // Padded, to spread over L1's sets.
        byte_row rounded[MAX_QUERIES];                         // For integer attention.
    };
} queries;

// Weights relative to the page's own peak. A query that sees none of the page has a total of 0.
typedef struct {
    _Alignas(64) float weights[MAX_QUERIES][PAGE];
    _Alignas(64) float peaks[MAX_QUERIES], totals[MAX_QUERIES];
    size_t visible; // Keys of the page that any of the queries sees.
} page_softmax;

// Where the weighted values go: result = fma(values, new share, result * old share). If there are
// no shares, the values are stored as they are.
typedef struct {
    float *results[MAX_QUERIES];
    const float *old_shares, *new_shares;
} destination;

// One query's part of a destination, copied so that the compiler need not load it for each store.
typedef struct {
    float *result;
    bool merges;
    float old_share, new_share;
} target;

INLINE target target_of(const destination *to, size_t query) {
    if (!to->old_shares) return (target){to->results[query]};
    return (target){to->results[query], true, to->old_shares[query], to->new_shares[query]};
}

INLINE void deliver(const target *to, size_t at, vfloat values) {
    float *y = to->result + at;
    store(y, to->merges ? fused(values, splat(to->new_share), load(y) * to->old_share) : values);
}

// Turns scores into weights. Each stage goes over all the queries, so that their latencies overlap.
KERNEL void weigh(const queries *q, size_t start, page_softmax *p) {
    for (size_t r = 0; r < q->count; r++) {
        float *scores = p->weights[r];
        for (size_t i = q->lengths[r] - min_size(start, q->lengths[r]); i < PAGE; i++)
            scores[i] = -__builtin_inff();
        vfloat peaks = load(scores);
        for (int i = LANES; i < PAGE; i += LANES) peaks = maximum(peaks, load(scores + i));
        p->peaks[r] = largest_lane(peaks);
    }
    for (size_t r = 0; r < q->count; r++) {
        vfloat v[PAGE / LANES];
        UNROLL
        for (int i = 0; i < PAGE / LANES; i++) {
            float *scores = p->weights[r] + i * LANES;
            store(scores, v[i] = exponential(load(scores) - p->peaks[r]));
        }
        p->totals[r] = tree_sum(v, PAGE / LANES);
    }
}
