// Attention's two products for a page of q8 or q4 keys and values, in whole numbers.
//
// Method  A q8 page is read in place, and a q4 page is first unpacked to q8's layout. Each product
//         prefetches half of the next page.
#pragma once

enum { MAX_BLOCK_ROWS = 16 }; // The most rows that `multiply_bytes` takes at once.

// One KV head's part of a page, ready for the products.
typedef struct {
    byte_matrix keys, values;
    const float *key_scales, *value_scales;
    _Alignas(64) uint8_t unpacked[2 * PAGE * MAX_HEAD];
} integer_page;

INLINE void open_page(const op *o, const uint8_t *head, uintptr_t next, integer_page *page) {
    const size_t size = o->head_dim, each = PAGE * size;
    const uint8_t *codes = o->kv_bits == 4 ? page->unpacked : head;
    if (o->kv_bits == 4) unpack_q4(head, size, page->unpacked);
    page->keys = (byte_matrix){codes, size / 4, PAGE, next};
    page->values = (byte_matrix){codes + each, PAGE / 4, size, next + head_bytes(o) - each};
    page->key_scales = (const float *)(head + scales_offset(o));
    page->value_scales = page->key_scales + PAGE;
    prefetch(next + each, 2 * PAGE * sizeof(float), 0, 1); // In q8 the two products leave this gap.
}

// A tier with AMX shapes its tiles before a group of queries goes over its pages.
INLINE void claim_tiles(const op *o, const queries *q) {
#ifdef HAS_TILES
    if (has_integer_attention(o) && rows_suit_tiles(q->count, q->size)) shape_whole_tiles();
#endif
}

INLINE void release_tiles(const op *o, const queries *q) {
#ifdef HAS_TILES
    if (has_integer_attention(o) && rows_suit_tiles(q->count, q->size)) _tile_release();
#endif
}

// Multiplies some rows from `first` on by a matrix, and returns how many.
INLINE size_t multiply_bytes(bool is_signed, const byte_row *x, size_t first, const queries *q,
                             const byte_matrix *m, dot_row *dots) {
#ifdef HAS_TILES
    if (rows_suit_tiles(q->count, q->size))
        return multiply_in_whole_tiles(is_signed, x, first, q->count, m, dots);
#endif
    return multiply_in_vectors(is_signed, x, first, q->count, m, dots);
}

INLINE vfloat load_dots(const int32_t *dots) {
    return __builtin_convertvector((vint)load_bytes((const uint8_t *)dots), vfloat);
}

INLINE void round_query(const op *o, const float *query, byte_row *row) {
    _Alignas(64) uint8_t codes[MAX_HEAD] = {0};
    row->scale = round_head(o, query, codes);
    fill_row(codes, o->head_dim, true, row);
}

KERNEL void score_integers(const queries *q, const integer_page *page, page_softmax *p) {
    _Alignas(64) dot_row dots[MAX_BLOCK_ROWS];
    for (size_t first = 0, rows; first < q->count; first += rows) {
        rows = multiply_bytes(true, q->rounded, first, q, &page->keys, dots);
        for (size_t r = 0; r < rows; r++) {
            const float scale = q->rounded[first + r].scale;
            UNROLL
            for (int i = 0; i < PAGE; i += LANES)
                store(&p->weights[first + r][i],
                      load_dots(dots[r] + i) * load(page->key_scales + i) * scale);
        }
    }
}

// Multiplies each weight by its value's scale, and rounds each query's to 0-255. Each stage goes
// over all the queries, so that their latencies overlap.
INLINE void round_weights(size_t count, const float *value_scales, page_softmax *p,
                          byte_row *rows) {
    _Alignas(64) float peaks[MAX_QUERIES] = {0}, factors[MAX_QUERIES], scales[MAX_QUERIES];
    _Alignas(64) uint8_t bytes[MAX_QUERIES][PAGE];
    for (size_t r = 0; r < count; r++) {
        vfloat peak = {0};
        UNROLL
        for (int i = 0; i < PAGE; i += LANES) {
            vfloat weight = load(&p->weights[r][i]) * load(value_scales + i);
            store(&p->weights[r][i], weight);
            peak = maximum(peak, weight);
        }
        peaks[r] = largest_lane(peak);
    }
    for (size_t r = 0; r < count; r += LANES) {
        vfloat peak = floored(load(peaks + r));
        store(factors + r, pick(peak == 0, splat(0), 255 / peak));
        store(scales + r, peak / 255);
    }
    for (size_t r = 0; r < count; r++) round_to_bytes(p->weights[r], factors[r], PAGE, bytes[r]);
    for (size_t r = 0; r < count; r++) {
        fill_row(bytes[r], PAGE, false, rows + r);
        rows[r].scale = scales[r];
    }
}

KERNEL void gather_integers(const queries *q, const integer_page *page, page_softmax *p,
                            const destination *to) {
    byte_row weights[MAX_QUERIES];
    _Alignas(64) dot_row dots[MAX_BLOCK_ROWS];
    const size_t size = q->size;
    round_weights(q->count, page->value_scales, p, weights);
    for (size_t first = 0, rows; first < q->count; first += rows) {
        rows = multiply_bytes(false, weights, first, q, &page->values, dots);
        for (size_t r = first; r < first + rows; r++) {
            if (!p->totals[r]) continue;
            const target into = target_of(to, r);
            UNROLL_BY_4
            for (size_t i = 0; i < size; i += LANES)
                deliver(&into, i, load_dots(dots[r - first] + i) * weights[r].scale);
        }
    }
}
