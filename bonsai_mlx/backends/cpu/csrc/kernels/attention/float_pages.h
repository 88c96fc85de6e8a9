// Attention's two products for a page of f16 keys and values, which are read in place.
//
// Method  All the queries go over the keys, and then all over the values, so that the half of the
//         page in use stays in L1. The next half is prefetched. Up to six queries share each load.
#pragma once

typedef vfloat block_sums[MAX_ROWS][4];

// Adds `rows` factors, `stride` apart, each times the same `vectors` vectors of halves.
INLINE void accumulate(int rows, int vectors, const float *factors, size_t stride,
                       const half *halves, block_sums sums) {
    vfloat columns[4];
    UNROLL
    for (int v = 0; v < vectors; v++) columns[v] = load_halves(halves + v * LANES);
    UNROLL
    for (int r = 0; r < rows; r++) {
        UNROLL
        for (int v = 0; v < vectors; v++)
            sums[r][v] = fused(splat(factors[r * stride]), columns[v], sums[r][v]);
    }
}

// Scores `rows` queries from `first` on, and prefetches from `next` as many bytes as it reads.
INLINE void score(int rows, const queries *q, size_t first, const half *keys, uintptr_t next,
                  page_softmax *p) {
    const int vectors = block_vectors(rows);
    const size_t bytes = vectors * LANES * sizeof(half);
    for (size_t key = 0; key < p->visible; key += vectors * LANES) {
        block_sums sums = {0};
        UNROLL_BY_4
        for (size_t i = 0; i < q->size / 16 * 16; i++, next += bytes) {
            if (rows < MAX_ROWS || !first) prefetch(next, bytes, 0, 1);
            accumulate(rows, vectors, &q->floats[first][i], MAX_HEAD + 16, keys + i * PAGE + key,
                       sums);
        }
        UNROLL
        for (int r = 0; r < rows; r++) {
            UNROLL
            for (int v = 0; v < vectors; v++)
                store(&p->weights[first + r][key + v * LANES], sums[r][v]);
        }
    }
}

// Sums the weighted values for `rows` queries from `first` on, in `vectors` vectors of dimensions
// from `at` on.
INLINE void gather_part(int rows, int vectors, const page_softmax *p, size_t first, size_t size,
                        size_t at, const half *values, uintptr_t next, const destination *to) {
    const size_t bytes = vectors * LANES * sizeof(half);
    block_sums sums = {0};
    next += at * sizeof(half) * PAGE;
    UNROLL_BY_4
    for (size_t i = 0; i < p->visible; i++, values += size, next += bytes) {
        if (rows < MAX_ROWS || !first) prefetch(next, bytes, 0, 1);
        accumulate(rows, vectors, &p->weights[first][i], PAGE, values + at, sums);
    }
    UNROLL
    for (int r = 0; r < rows; r++) {
        if (!p->totals[first + r]) continue;
        const target into = target_of(to, first + r);
        UNROLL
        for (int v = 0; v < vectors; v++) deliver(&into, at + v * LANES, sums[r][v]);
    }
}

INLINE void gather(int rows, const page_softmax *p, size_t first, size_t size, const half *values,
                   uintptr_t next, const destination *to) {
    const int vectors = block_vectors(rows);
    size_t at = 0;
    for (; at + vectors * LANES <= size; at += vectors * LANES)
        gather_part(rows, vectors, p, first, size, at, values, next, to);
    for (; at < size; at += LANES) gather_part(rows, 1, p, first, size, at, values, next, to);
}

// The page's first key is at position `start`.
KERNEL void score_floats(const queries *q, const half *keys, size_t start, page_softmax *p) {
    const uintptr_t values = (uintptr_t)(keys + PAGE * q->size);
    p->visible = 0;
    for (size_t r = 0; r < q->count; r++) p->visible = max_size(p->visible, q->lengths[r]);
    p->visible = min_size(PAGE, p->visible - start);

    size_t r = 0;
    for (; r + MAX_ROWS <= q->count; r += MAX_ROWS) score(MAX_ROWS, q, r, keys, values, p);
    for (; r + 4 <= q->count; r += 4) score(4, q, r, keys, values, p);
    for (; r + 2 <= q->count; r += 2) score(2, q, r, keys, values, p);
    if (r < q->count) score(1, q, r, keys, values, p);
}

KERNEL void gather_floats(const queries *q, const page_softmax *p, const half *keys, uintptr_t next,
                          const destination *to) {
    const half *values = keys + PAGE * q->size;
    size_t r = 0;
    for (; r + MAX_ROWS <= q->count; r += MAX_ROWS)
        gather(MAX_ROWS, p, r, q->size, values, next, to);
    for (; r + 4 <= q->count; r += 4) gather(4, p, r, q->size, values, next, to);
    for (; r + 2 <= q->count; r += 2) gather(2, p, r, q->size, values, next, to);
    if (r < q->count) gather(1, p, r, q->size, values, next, to);
}
