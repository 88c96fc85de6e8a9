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
KERNEL void take_queries(const op *o, const step *s, size_t kv_head, size_t first, size_t stop,
                         queries *q) {
    size_t longest = 0, n = first;
    q->size = o->head_dim, q->kv_head = kv_head, q->token = token_of(o, first);
    for (; n < stop && s->first_pages[token_of(o, n)] == s->first_pages[q->token]; n++) {
        const float *query = (const float *)o->input + query_offset(o, kv_head, n);
        if (has_integer_attention(o))
            round_query(o, query, &q->rounded[n - first]);
        else
            memcpy(q->floats[n - first], query, q->size * sizeof(float));
        q->lengths[n - first] = (size_t)s->positions[token_of(o, n)] + 1;
        longest = max_size(longest, q->lengths[n - first]);
    }
    q->count = n - first, q->pages = ceil_div(longest, PAGE);
}

// The page that the queries are attending to.
typedef struct {
    const uint8_t *head;
    uintptr_t next; // The same head in the next page, to prefetch.
    integer_page integers;
} current_page;

// Moves to a page, and finds the queries' weights for it.
KERNEL void weigh_page(const op *o, const step *s, const queries *q, size_t page,
                       current_page *current, page_softmax *p) {
    current->head = head_in_page(o, s, q->token, page, q->kv_head);
    current->next =
        (uintptr_t)head_in_page(o, s, q->token, min_size(page + 1, q->pages - 1), q->kv_head);
    if (has_integer_attention(o)) {
        open_page(o, current->head, current->next, &current->integers);
        score_integers(q, &current->integers, p);
    } else {
        score_floats(q, (const half *)current->head, page * PAGE, p);
    }
    weigh(q, page * PAGE, p);
}

INLINE void gather_page(const op *o, const queries *q, const current_page *current, page_softmax *p,
                        const destination *to) {
    if (has_integer_attention(o))
        gather_integers(q, &current->integers, p, to);
    else
        gather_floats(q, p, (const half *)current->head, current->next, to);
}

// An item is one page of one group of queries.
KERNEL void split_attend(const op *o, const step *s, size_t begin, size_t end) {
    const size_t all = s->tokens * o->heads / o->kv_heads, groups = ceil_div(all, MAX_QUERIES);
    const size_t split_count = split_pages(o, s);
    queries q;
    current_page current;
    page_softmax p;
    destination to = {0};
    for (size_t item = begin, count; item < end; item += count) {
        size_t kv_head = item / split_count / groups,
               first = item / split_count % groups * MAX_QUERIES;
        size_t stop = min_size(all, first + MAX_QUERIES), first_page = item % split_count;
        count = min_size(end - item, split_count - first_page);
        for (; first < stop; first += q.count) {
            take_queries(o, s, kv_head, first, stop, &q);
            claim_tiles(o, &q);
            for (size_t page = first_page; page < min_size(q.pages, first_page + count); page++) {
                weigh_page(o, s, &q, page, &current, &p);
                for (size_t r = 0; r < q.count; r++) {
                    float *y = (float *)o->output +
                               partial_offset(o, kv_head, first + r, split_count) +
                               page * partial_floats(o);
                    to.results[r] = y, y[q.size] = p.peaks[r], y[q.size + 1] = p.totals[r];
                }
                gather_page(o, &q, &current, &p, &to);
            }
            release_tiles(o, &q);
        }
    }
}

// The factors for a vector of queries' old results, and for those of the page that is joining.
typedef struct {
    vfloat old, new;
} shares;

// Merges a page's peaks and totals into those of the pages before it.
INLINE shares merge_page(float *peaks, float *totals, vfloat page_peak, vfloat page_total) {
    vfloat before = load(peaks), gap = exponential(-magnitude(before - page_peak));
    vint rises = page_peak > before;
    shares share = {pick(rises, gap, splat(1)), pick(rises, splat(1), gap)};
    store(peaks, pick(rises, page_peak, before));
    store(totals, fused(page_total, share.new, load(totals) * share.old));
    return share;
}

INLINE void merge_totals(softmax *m, size_t count, const page_softmax *p) {
    for (size_t r = 0; r < count; r += LANES) {
        shares share =
            merge_page(m->peaks + r, m->totals + r, load(p->peaks + r), load(p->totals + r));
        store(m->old_shares + r, share.old);
        store(m->new_shares + r, share.new);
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

// Divides query `n`'s result by its total, undoes any rotation, applies any gate, and outputs it.
INLINE void finish_query(const op *o, size_t kv_head, size_t n, float *result, float total) {
    const size_t size = o->head_dim;
    float *y = (float *)o->output + query_offset(o, kv_head, n);
    for (size_t i = 0; i < size; i += LANES) store(y + i, load(result + i) * (1 / total));
    if (has_integer_attention(o)) rotate_head_back(o, y);
    size_t gate = token_of(o, n) * padded(qkv_width(o)) + (2 * head_of(o, kv_head, n) + 1) * size;
    for (size_t i = 0; o->gated && i < size; i += LANES)
        store(y + i, times_sigmoid(load(y + i), load((const float *)o->extra + gate + i)));
}

KERNEL void attend_sequence(const op *o, const step *s, size_t first, const queries *q) {
    const size_t size = q->size, kv_head = q->kv_head, split_count = split_pages(o, s);
    const float *partials[MAX_QUERIES];
    softmax m;
    current_page current;
    page_softmax p;
    destination to = {.old_shares = m.old_shares, .new_shares = m.new_shares};
    for (size_t r = 0; r < MAX_QUERIES; r++)
        m.peaks[r] = p.peaks[r] = -__builtin_inff(), m.totals[r] = p.totals[r] = 0;
    for (size_t r = 0; r < q->count; r++) {
        to.results[r] = memset(m.results[r], 0, size * sizeof(float));
        partials[r] =
            (const float *)o->weights + partial_offset(o, kv_head, first + r, split_count);
    }

    for (size_t page = 0; page < min_size(q->pages, split_count); page++)
        merge_partials(&m, q, partials, page * partial_floats(o), &p);
    claim_tiles(o, q);
    for (size_t page = split_count; page < q->pages; page++) {
        weigh_page(o, s, q, page, &current, &p);
        merge_totals(&m, q->count, &p);
        gather_page(o, q, &current, &p, &to);
    }
    release_tiles(o, q);
    for (size_t r = 0; r < q->count; r++)
        finish_query(o, kv_head, first + r, m.results[r], m.totals[r]);
}

// An item is a group of one KV head's queries.
KERNEL void attend(const op *o, const step *s, size_t begin, size_t end) {
    const size_t all = s->tokens * o->heads / o->kv_heads;
    const size_t each = queries_per_item(o, s), groups = ceil_div(all, each);
    queries q;
    for (size_t item = begin; item < end; item++) {
        size_t first = item % groups * each, stop = min_size(all, first + each);
        for (; first < stop; first += q.count) {
            take_queries(o, s, item / groups, first, stop, &q);
            attend_sequence(o, s, first, &q);
        }
    }
}
