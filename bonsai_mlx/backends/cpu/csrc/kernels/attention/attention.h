// Causal attention over KV pages. Each page is one block of an online softmax, merged in order.
//
// Threads Merging rounds, so its order is fixed, but each page's own softmax is independent. When
//         there are few queries, SPLIT_ATTEND computes those partial results on any thread, as
//         flash decoding does, and ATTEND only merges them.
#pragma once

// The queries' softmax over the pages so far.
typedef struct {
    _Alignas(64) float results[MAX_QUERIES][MAX_HEAD + 16];
    float peaks[MAX_QUERIES], totals[MAX_QUERIES];
    float old_shares[MAX_QUERIES], new_shares[MAX_QUERIES]; // For the page that is joining.
} softmax;

// Query `n` of a KV head is head `n % shared` among those that share it, of token `n / shared`.
INLINE size_t token_of(const op *o, size_t n) {
    return n / (o->heads / o->kv_heads);
}
INLINE size_t head_of(const op *o, size_t kv_head, size_t n) {
    size_t shared = o->heads / o->kv_heads;
    return kv_head * shared + n % shared;
}
INLINE size_t query_offset(const op *o, size_t kv_head, size_t n) {
    return token_of(o, n) * padded(o->heads * o->head_dim) + head_of(o, kv_head, n) * o->head_dim;
}
INLINE size_t partial_offset(const op *o, size_t kv_head, size_t n, size_t pages) {
    return (token_of(o, n) * o->heads + head_of(o, kv_head, n)) * pages * partial_floats(o);
}

// Copies queries from `first` up to `stop`, or to the end of their sequence if that comes sooner.
// Returns the number of pages that they see.
KERNEL size_t take_queries(const op *o, const step *s, size_t kv_head, size_t first, size_t stop,
                           queries *q) {
    size_t longest = 0, n = first;
    q->size = o->head_dim;
    for (; n < stop && s->first_pages[token_of(o, n)] == s->first_pages[token_of(o, first)]; n++) {
        memcpy(q->queries[n - first], (const float *)o->input + query_offset(o, kv_head, n),
               q->size * sizeof(float));
        q->lengths[n - first] = (size_t)s->positions[token_of(o, n)] + 1;
        longest = max_size(longest, q->lengths[n - first]);
    }
    q->count = n - first;
    return ceil_div(longest, PAGE);
}

// An item is one page of one group of queries.
KERNEL void split_attend(const op *o, const step *s, size_t begin, size_t end) {
    const size_t all = s->tokens * o->heads / o->kv_heads, groups = ceil_div(all, MAX_QUERIES);
    const size_t split_count = split_pages(o, s);
    queries q;
    page_softmax p;
    destination to = {0};
    for (size_t item = begin, count; item < end; item += count) {
        size_t kv_head = item / split_count / groups,
               first = item / split_count % groups * MAX_QUERIES;
        size_t stop = min_size(all, first + MAX_QUERIES), first_page = item % split_count;
        count = min_size(end - item, split_count - first_page);
        for (; first < stop; first += q.count) {
            size_t pages = take_queries(o, s, kv_head, first, stop, &q), token = token_of(o, first);
            for (size_t page = first_page; page < min_size(pages, first_page + count); page++) {
                const uint8_t *keys = keys_of(o, s, token, page, kv_head);
                weigh_page(o, &q, keys, page * PAGE, &p);
                for (size_t r = 0; r < q.count; r++) {
                    float *y = (float *)o->output +
                               partial_offset(o, kv_head, first + r, split_count) +
                               page * partial_floats(o);
                    to.results[r] = y, y[q.size] = p.peaks[r], y[q.size + 1] = p.totals[r];
                }
                gather_page(o, &q, &p, keys,
                            keys_of(o, s, token, min_size(page + 1, pages - 1), kv_head), &to);
            }
        }
    }
}

// Merges a page's maxima and sums, and finds the factors for the old results and for the page's.
INLINE void merge_totals(softmax *m, size_t count, const page_softmax *p) {
    for (size_t r = 0; r < count; r += LANES) {
        vfloat before = load(m->peaks + r), peak = load(p->peaks + r);
        vfloat gap = exponential(-magnitude(before - peak));
        vint rises = peak > before;
        vfloat old_share = pick(rises, gap, splat(1)), new_share = pick(rises, splat(1), gap);
        store(m->peaks + r, pick(rises, peak, before));
        store(m->totals + r,
              fused(load(p->totals + r), new_share, load(m->totals + r) * old_share));
        store(m->old_shares + r, old_share);
        store(m->new_shares + r, new_share);
    }
}

INLINE void merge_partials(softmax *m, const queries *q, const float *const partials[],
                           size_t offset, page_softmax *p) {
    for (size_t r = 0; r < q->count; r++)
        p->peaks[r] = partials[r][offset + q->size],
        p->totals[r] = partials[r][offset + q->size + 1];
    merge_totals(m, q->count, p);
    for (size_t r = 0; r < q->count; r++)
        for (size_t i = 0; p->totals[r] && i < q->size; i += LANES)
            store(&m->results[r][i], fused(load(partials[r] + offset + i), splat(m->new_shares[r]),
                                           load(&m->results[r][i]) * m->old_shares[r]));
}

KERNEL void attend_sequence(const op *o, const step *s, size_t kv_head, size_t first,
                            const queries *q, size_t pages) {
    const size_t size = q->size, token = token_of(o, first), split_count = split_pages(o, s);
    const float *partials[MAX_QUERIES];
    softmax m;
    page_softmax p;
    destination to = {.old_shares = m.old_shares, .new_shares = m.new_shares};
    for (size_t r = 0; r < MAX_QUERIES; r++)
        m.peaks[r] = p.peaks[r] = -__builtin_inff(), m.totals[r] = p.totals[r] = 0;
    for (size_t r = 0; r < q->count; r++) {
        to.results[r] = memset(m.results[r], 0, size * sizeof(float));
        partials[r] =
            (const float *)o->weights + partial_offset(o, kv_head, first + r, split_count);
    }

    for (size_t page = 0; page < min_size(pages, split_count); page++)
        merge_partials(&m, q, partials, page * partial_floats(o), &p);
    for (size_t page = split_count; page < pages; page++) {
        const uint8_t *keys = keys_of(o, s, token, page, kv_head);
        weigh_page(o, q, keys, page * PAGE, &p);
        merge_totals(&m, q->count, &p);
        gather_page(o, q, &p, keys, keys_of(o, s, token, min_size(page + 1, pages - 1), kv_head),
                    &to);
    }

    for (size_t r = 0, n = first; r < q->count; r++, n++) {
        float *y = (float *)o->output + query_offset(o, kv_head, n);
        size_t gate =
            token_of(o, n) * padded(qkv_width(o)) + (2 * head_of(o, kv_head, n) + 1) * size;
        for (size_t i = 0; i < size; i += LANES) {
            vfloat result = load(&m.results[r][i]) * (1 / m.totals[r]);
            store(y + i, o->gated ? times_sigmoid(result, load((const float *)o->extra + gate + i))
                                  : result);
        }
    }
}

// An item is a group of one KV head's queries.
KERNEL void attend(const op *o, const step *s, size_t begin, size_t end) {
    const size_t all = s->tokens * o->heads / o->kv_heads;
    const size_t each = queries_per_item(o, s), groups = ceil_div(all, each);
    queries q;
    for (size_t item = begin; item < end; item++) {
        size_t first = item % groups * each, stop = min_size(all, first + each);
        for (; first < stop; first += q.count) {
            size_t pages = take_queries(o, s, item / groups, first, stop, &q);
            attend_sequence(o, s, item / groups, first, &q, pages);
        }
    }
}
