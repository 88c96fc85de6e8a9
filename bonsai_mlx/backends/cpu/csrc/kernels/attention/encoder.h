// An encoder's attention, in which every query sees every key and nothing is rounded.
//
// Method  Each vector lane is a query, and keys and values go to every lane. So a head of any size
//         fills the vectors, and a page's softmax never looks across lanes.
// Layout  See encoder_head_floats. Whatever lies past the last key has no effect.
#pragma once

INLINE float *encoder_head(const op *o, const step *s, size_t token, size_t page, size_t head) {
    return (float *)s->pages[(size_t)s->first_pages[token] + page] + head * encoder_head_floats(o);
}

KERNEL void split_heads(const op *o, const step *s, size_t begin, size_t end) {
    const size_t size = o->head_dim, width = o->heads * size;
    for (size_t token = begin; token < end; token++) {
        const size_t position = (size_t)s->positions[token];
        const float *x = (const float *)o->input + token * padded(3 * width);
        const float *table = (const float *)o->extra + token * padded(o->rope_dims);
        float *query = (float *)o->output + token * padded(width);
        for (size_t head = 0; head < o->heads; head++, x += size, query += size) {
            float *key = encoder_head(o, s, token, position / PAGE, head) + position % PAGE * size;
            rope_head(o, x, NULL, table, query);
            rope_head(o, x + width, NULL, table, key);
            memcpy(key + PAGE * size, x + 2 * width, size * sizeof(float));
        }
    }
}

// BAND queries, and their softmax over the pages so far. Band i has each query's value i.
typedef struct {
    band queries[MAX_HEAD], results[MAX_HEAD];
    float peaks[BAND], totals[BAND];
} query_band;

// One head's part of a page.
typedef struct {
    const float *keys, *values;
    size_t size, visible;
    uintptr_t next; // The same head in the next page, to prefetch, or 0.
} encoder_page;

// Prefetches `rows` rows of `row_floats` floats, from row `first` on.
INLINE void prefetch_rows(int rows, uintptr_t from, size_t row_floats, size_t first) {
    const size_t bytes = row_floats * sizeof(float);
    for (size_t at = first * bytes; at < (first + rows) * bytes; at += 64)
        prefetch(from + at, 64, 0, 1);
}

INLINE void score_keys(int rows, query_band *q, const encoder_page *p, size_t key, band *scores) {
    band sums[BAND_ROWS];
    clear_bands(rows, sums);
    if (p->next) prefetch_rows(rows, p->next, p->size, key);
    multiply_bands(rows, (scalars){p->keys + key * p->size, p->size, 1}, q->queries, p->size, sums);
    UNROLL
    for (int r = 0; r < rows; r++) {
        UNROLL
        for (int v = 0; v < BAND_VECTORS; v++) scores[key + r][v] = sums[r][v];
    }
}

KERNEL void score_band(query_band *q, const encoder_page *p, band scores[PAGE]) {
    size_t key = 0;
    for (; key + BAND_ROWS <= p->visible; key += BAND_ROWS)
        score_keys(BAND_ROWS, q, p, key, scores);
    for (; key < p->visible; key += 2) score_keys(2, q, p, key, scores);
    for (key = p->visible; key < PAGE; key++)
        for (int v = 0; v < BAND_VECTORS; v++) scores[key][v] = splat(-__builtin_inff());
}

// Turns scores into weights, and merges the page's peaks and totals into the band's.
KERNEL void weigh_band(query_band *q, band scores[PAGE], shares share[BAND_VECTORS]) {
    band peaks, sums[PAGE / 2];
    memcpy(peaks, scores[0], sizeof peaks);
    for (int key = 1; key < PAGE; key++) {
        UNROLL
        for (int v = 0; v < BAND_VECTORS; v++) peaks[v] = maximum(peaks[v], scores[key][v]);
    }
    NO_UNROLL
    for (int key = 0; key < PAGE / 2; key++) {
        vfloat *lower = scores[key], *upper = scores[key + PAGE / 2];
        UNROLL
        for (int v = 0; v < BAND_VECTORS; v++) {
            lower[v] = exponential(lower[v] - peaks[v]);
            upper[v] = exponential(upper[v] - peaks[v]);
            sums[key][v] = lower[v] + upper[v];
        }
    }
    for (int n = PAGE / 4; n; n /= 2)
        for (int key = 0; key < n; key++)
            for (int v = 0; v < BAND_VECTORS; v++) sums[key][v] += sums[key + n][v];
    for (int v = 0; v < BAND_VECTORS; v++)
        share[v] = merge_page(q->peaks + v * LANES, q->totals + v * LANES, peaks[v], sums[0][v]);
}

// Merges `rows` dimensions of the page's weighted values, from `first` on, into the results.
INLINE void gather_values(int rows, query_band *q, const encoder_page *p, size_t first,
                          band *weights, const shares *share) {
    band sums[BAND_ROWS], *results = q->results + first;
    clear_bands(rows, sums);
    if (p->next) prefetch_rows(rows, p->next, PAGE, p->size + first);
    multiply_bands(rows, (scalars){p->values + first, 1, p->size}, weights, p->visible, sums);
    UNROLL
    for (int v = 0; v < BAND_VECTORS; v++) {
        const shares of = share[v];
        UNROLL
        for (int r = 0; r < rows; r++)
            results[r][v] = fused(sums[r][v], of.new, results[r][v] * of.old);
    }
}

KERNEL void gather_band(query_band *q, const encoder_page *p, band weights[PAGE],
                        const shares share[BAND_VECTORS]) {
    size_t i = 0;
    for (; i + BAND_ROWS <= p->size; i += BAND_ROWS)
        gather_values(BAND_ROWS, q, p, i, weights, share);
    for (; i < p->size; i += 2) gather_values(2, q, p, i, weights, share);
}

// Starts a band's softmax with `count` queries that lie `stride` apart.
INLINE void start_band(query_band *q, const float *x, size_t stride, size_t count, size_t size) {
    const float scale = 1 / __builtin_sqrtf((float)size);
    memset(q->queries, 0, size * sizeof(band));
    memset(q->results, 0, size * sizeof(band));
    for (size_t n = 0; n < BAND; n++) q->peaks[n] = -__builtin_inff(), q->totals[n] = 0;
    for (size_t n = 0; n < count; n++, x += stride)
        for (size_t i = 0; i < size; i++) q->queries[i][n / LANES][n % LANES] = x[i] * scale;
}

INLINE void finish_band(const query_band *q, float *y, size_t stride, size_t count, size_t size) {
    for (size_t n = 0; n < count; n++, y += stride) {
        const float factor = 1 / q->totals[n];
        for (size_t i = 0; i < size; i++) y[i] = q->results[i][n / LANES][n % LANES] * factor;
    }
}

// An item is a block of one head's queries.
KERNEL void full_attend(const op *o, const step *s, size_t begin, size_t end) {
    const size_t size = o->head_dim, stride = padded(o->heads * size);
    const size_t blocks = ceil_div(s->tokens, QUERY_BLOCK);
    query_band bands[QUERY_BLOCK / BAND];
    band scores[PAGE];
    shares share[BAND_VECTORS];
    for (size_t item = begin; item < end; item++) {
        const size_t head = item / blocks, token = item % blocks * QUERY_BLOCK;
        const size_t count = min_size(QUERY_BLOCK, s->tokens - token);
        const size_t length = (size_t)s->positions[0] + 1, pages = ceil_div(length, PAGE);
        const float *x = (const float *)o->input + token * stride + head * size;
        float *y = (float *)o->output + token * stride + head * size;
        for (size_t n = 0; n < count; n += BAND)
            start_band(&bands[n / BAND], x + n * stride, stride, min_size(BAND, count - n), size);

        for (size_t page = 0; page < pages; page++) {
            const float *keys = encoder_head(o, s, 0, page, head);
            encoder_page p = {keys, keys + PAGE * size, size, min_size(PAGE, length - page * PAGE),
                              (uintptr_t)encoder_head(o, s, 0, (page + 1) % pages, head)};
            for (query_band *q = bands; q < bands + ceil_div(count, BAND); q++, p.next = 0) {
                score_band(q, &p, scores);
                weigh_band(q, scores, share);
                gather_band(q, &p, scores, share);
            }
        }

        for (size_t n = 0; n < count; n += BAND)
            finish_band(&bands[n / BAND], y + n * stride, stride, min_size(BAND, count - n), size);
    }
}
