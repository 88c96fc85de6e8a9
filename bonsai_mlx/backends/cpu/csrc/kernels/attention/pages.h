// Attention of a group of queries over one KV page, which is read in place in any precision.
//
// Method  All the queries go over the keys, and then all over the values, so that the half of the
//         page in use stays in L1. The next half is prefetched. Up to six queries share each load.
#pragma once

enum { MAX_ROWS = 6, PAGE_VECTORS = REGISTERS / 8 };

// Queries of one sequence and one KV head.
typedef struct {
    size_t count, size;
    size_t lengths[MAX_QUERIES];                            // Keys that each query sees.
    _Alignas(64) float queries[MAX_QUERIES][MAX_HEAD + 16]; // Padded, to spread over L1's sets.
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

typedef vfloat block_sums[MAX_ROWS][4];

INLINE int page_vectors(int rows) {
    return rows > 2 ? PAGE_VECTORS : 4;
}

INLINE void accumulate(int rows, int vectors, const float *a, size_t stride, const vfloat b[4],
                       block_sums sums) {
    UNROLL
    for (int r = 0; r < rows; r++) {
        UNROLL
        for (int v = 0; v < vectors; v++)
            sums[r][v] = fused(splat(a[r * stride]), b[v], sums[r][v]);
    }
}

// Scores `rows` queries from `first` on, and prefetches from `next` as many bytes as it reads.
INLINE void score(qtype qt, int rows, const queries *q, size_t first, const uint8_t *keys,
                  uintptr_t next, page_softmax *p) {
    const int vectors = page_vectors(rows);
    const size_t bytes = vectors * LANES * code_size(qt), size = q->size;
    const half *all_scales = (const half *)(keys + code_index(qt, size) * PAGE);
    for (size_t key = 0; key < p->visible; key += vectors * LANES) {
        block_sums sums = {0};
        for (size_t part = 0; part < size; part += 16) {
            const uint8_t *codes = keys + (code_index(qt, part) * PAGE + key) * code_size(qt);
            vfloat scales[4] = {0}, columns[4];
            UNROLL
            for (int v = 0; qt != F16 && v < vectors; v++)
                scales[v] = load_halves(all_scales + part / GROUP * PAGE + key + v * LANES);
            UNROLL_BY_4
            for (size_t i = 0; i < 16; i++, next += bytes / (qt == INT4 ? 2 : 1)) {
                if (rows < MAX_ROWS || !first) prefetch(next, bytes, 0, 1);
                UNROLL
                for (int v = 0; v < vectors; v++)
                    columns[v] = cached_values(qt, codes + (i * PAGE + v * LANES) * code_size(qt),
                                               part % GROUP, scales[v]);
                accumulate(rows, vectors, &q->queries[first][part + i], MAX_HEAD + 16, columns,
                           sums);
            }
        }
        UNROLL
        for (int r = 0; r < rows; r++) {
            UNROLL
            for (int v = 0; v < vectors; v++)
                store(&p->weights[first + r][key + v * LANES], sums[r][v]);
        }
    }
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

// Sums the weighted values for `rows` queries from `first` on, in `vectors` vectors of dimensions
// from `at` on.
INLINE void gather_part(qtype qt, int rows, int vectors, const page_softmax *p, size_t first,
                        size_t size, size_t at, const uint8_t *values, const float *scales,
                        uintptr_t next, const destination *to) {
    const size_t bytes = vectors * LANES * code_size(qt) / (qt == INT4 ? 2 : 1),
                 stride = code_index(qt, size) * code_size(qt);
    const uint8_t *codes = values + code_index(qt, at) * code_size(qt);
    block_sums sums = {0};
    next += code_index(qt, at) * code_size(qt) * PAGE;
    UNROLL_BY_4
    for (size_t i = 0; i < p->visible; i++, codes += stride, next += bytes) {
        if (rows < MAX_ROWS || !first) prefetch(next, bytes, 0, 1);
        vfloat columns[4];
        UNROLL
        for (int v = 0; v < vectors; v++) {
            // Vectors that span less than a group may start in its middle.
            bool upper =
                (vectors * LANES < GROUP ? at + v * LANES : (size_t)v * LANES) % GROUP >= 16;
            vfloat scale =
                qt == F16 ? splat(0) : splat(scales[(at / GROUP + v * LANES / GROUP) * PAGE + i]);
            columns[v] =
                cached_values(qt, codes + code_index(qt, v * LANES) * code_size(qt), upper, scale);
        }
        accumulate(rows, vectors, &p->weights[first][i], PAGE, columns, sums);
    }
    UNROLL
    for (int r = 0; r < rows; r++) {
        if (!p->totals[first + r]) continue;
        float *y = to->results[first + r] + at;
        UNROLL
        for (int v = 0; v < vectors; v++, y += LANES)
            store(y, !to->old_shares ? sums[r][v]
                                     : fused(sums[r][v], splat(to->new_shares[first + r]),
                                             load(y) * to->old_shares[first + r]));
    }
}

INLINE void gather(qtype qt, int rows, const page_softmax *p, size_t first, size_t size,
                   const uint8_t *values, const float *scales, uintptr_t next,
                   const destination *to) {
    const int vectors = page_vectors(rows);
    size_t at = 0;
    for (; at + vectors * LANES <= size; at += vectors * LANES)
        gather_part(qt, rows, vectors, p, first, size, at, values, scales, next, to);
    for (; at < size; at += LANES)
        gather_part(qt, rows, 1, p, first, size, at, values, scales, next, to);
}

INLINE void score_all(qtype qt, const queries *q, const uint8_t *keys, uintptr_t next,
                      page_softmax *p) {
    size_t r = 0;
    for (; r + MAX_ROWS <= q->count; r += MAX_ROWS) score(qt, MAX_ROWS, q, r, keys, next, p);
    for (; r + 4 <= q->count; r += 4) score(qt, 4, q, r, keys, next, p);
    for (; r + 2 <= q->count; r += 2) score(qt, 2, q, r, keys, next, p);
    if (r < q->count) score(qt, 1, q, r, keys, next, p);
}

INLINE void gather_all(qtype qt, const queries *q, const page_softmax *p, const uint8_t *values,
                       uintptr_t next, const destination *to) {
    _Alignas(64) float scales[MAX_HEAD / GROUP * PAGE];
    const half *halves = (const half *)(values + code_index(qt, q->size) * PAGE);
    for (size_t i = 0; qt != F16 && i < q->size / GROUP * PAGE; i += LANES)
        store(scales + i, load_halves(halves + i));
    size_t r = 0;
    for (; r + MAX_ROWS <= q->count; r += MAX_ROWS)
        gather(qt, MAX_ROWS, p, r, q->size, values, scales, next, to);
    for (; r + 4 <= q->count; r += 4) gather(qt, 4, p, r, q->size, values, scales, next, to);
    for (; r + 2 <= q->count; r += 2) gather(qt, 2, p, r, q->size, values, scales, next, to);
    if (r < q->count) gather(qt, 1, p, r, q->size, values, scales, next, to);
}

INLINE void prefetch_scales(qtype qt, uintptr_t codes, size_t size) {
    if (qt != F16)
        prefetch(codes + code_index(qt, size) * PAGE, size / GROUP * PAGE * sizeof(half), 0, 1);
}

// The page's first key is at position `start`.
KERNEL void weigh_page(const op *o, const queries *q, const uint8_t *keys, size_t start,
                       page_softmax *p) {
    uintptr_t values = (uintptr_t)keys + head_bytes(o) / 2;
    p->visible = 0;
    for (size_t r = 0; r < q->count; r++) p->visible = max_size(p->visible, q->lengths[r]);
    p->visible = min_size(PAGE, p->visible - start);
    prefetch_scales(o->qtype, values, q->size);
    if (o->qtype == F16) score_all(F16, q, keys, values, p);
    if (o->qtype == INT8) score_all(INT8, q, keys, values, p);
    if (o->qtype == INT4) score_all(INT4, q, keys, values, p);
    weigh(q, start, p);
}

KERNEL void gather_page(const op *o, const queries *q, const page_softmax *p, const uint8_t *keys,
                        const uint8_t *next_keys, const destination *to) {
    const uint8_t *values = keys + head_bytes(o) / 2;
    uintptr_t next = (uintptr_t)next_keys;
    prefetch_scales(o->qtype, next, q->size);
    if (o->qtype == F16) gather_all(F16, q, p, values, next, to);
    if (o->qtype == INT8) gather_all(INT8, q, p, values, next, to);
    if (o->qtype == INT4) gather_all(INT4, q, p, values, next, to);
}
