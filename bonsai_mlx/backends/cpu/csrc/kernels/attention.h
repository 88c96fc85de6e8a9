// Causal attention over KV pages. Each page is one block of an online softmax, merged in order.
#pragma once

// Normalizes a head if it has a gain, then turns each pair (x[i], x[i + rotary / 2]).
INLINE void rotate_head(const op *o, const float *x, const float *gain, const float *rotation,
                        float *y) {
    float normalized[MAX_HEAD];
    if (gain) normalize(x, gain, o->epsilon, o->head_dim, normalized);
    const float *restrict from = gain ? normalized : x;
    size_t pairs = o->rotary / 2;
    memcpy(y + o->rotary, from + o->rotary, (o->head_dim - o->rotary) * sizeof(float));
    for (size_t i = 0; i < pairs; i++) {
        float a = from[i], b = from[i + pairs], cosine = rotation[i], sine = rotation[i + pairs];
        y[i] = __builtin_fmaf(a, cosine, -(b * sine));
        y[i + pairs] = __builtin_fmaf(a, sine, b * cosine);
    }
}

// An item is one token of one KV head. Tokens vary fastest, since they share lines of the keys.
KERNEL void rotate(const op *o, const step *s, size_t begin, size_t end) {
    size_t size = o->head_dim, shared = o->heads / o->kv_heads;
    float scale = 1 / __builtin_sqrtf((float)size);
    for (size_t item = begin; item < end; item++) {
        size_t kv_head = item / s->tokens, token = item % s->tokens;
        const float *x = (const float *)o->input + token * padded(qkv_width(o));
        const float *kv = x + qkv_width(o) - 2 * o->kv_heads * size;
        const float *rotation = s->rotations + token * o->rotary;
        for (size_t head = kv_head * shared; head < (kv_head + 1) * shared; head++) {
            float *query = (float *)o->output + token * padded(o->heads * size) + head * size;
            rotate_head(o, x + (o->gated ? 2 : 1) * head * size, o->weights, rotation, query);
            for (size_t i = 0; i < size; i += LANES) store(query + i, load(query + i) * scale);
        }

        size_t position = (size_t)s->positions[token], slot = position % PAGE;
        uint8_t *keys = keys_of(o, s, token, position / PAGE, kv_head);
        float key[MAX_HEAD] = {0};
        rotate_head(o, kv + kv_head * size, o->extra, rotation, key);
        store_head(o, key, slot, true, keys);
        const float *value = kv + (o->kv_heads + kv_head) * size;
        store_head(o, value, slot, false, keys + head_bytes(o) / 2);
    }
}

// Queries of one sequence and one KV head, with their softmax so far.
typedef struct {
    float queries[MAX_QUERIES][MAX_HEAD], results[MAX_QUERIES][MAX_HEAD];
    float peaks[MAX_QUERIES], totals[MAX_QUERIES];
    size_t lengths[MAX_QUERIES]; // Keys that each may see.
    uintptr_t next;              // The page to fetch meanwhile.
} softmax;

// Turns a block's scores into weights relative to its own peak. Returns their sum.
INLINE float weigh(float scores[PAGE], size_t visible, float *peak) {
    for (size_t i = visible; i < PAGE; i++) scores[i] = -__builtin_inff();
    vfloat v[PAGE / LANES], peaks = load(scores);
    for (int i = 1; i < PAGE / LANES; i++) peaks = maximum(peaks, load(scores + i * LANES));
    *peak = largest_lane(peaks);
    for (int i = 0; i < PAGE / LANES; i++)
        store(scores + i * LANES, v[i] = exponential(load(scores + i * LANES) - *peak));
    return tree_sum(v, PAGE / LANES);
}

INLINE void merge(softmax *m, size_t row, size_t size, float peak, float total,
                  const float *result) {
    float before = m->peaks[row], gap = exponential(splat(-__builtin_fabsf(before - peak)))[0];
    float old_share = peak > before ? gap : 1, new_share = peak > before ? 1 : gap;
    m->peaks[row] = peak > before ? peak : before;
    m->totals[row] = __builtin_fmaf(total, new_share, m->totals[row] * old_share);
    for (size_t i = 0; i < size; i += LANES) {
        float *sum = &m->results[row][i];
        store(sum, fused(load(result + i), splat(new_share), load(sum) * old_share));
    }
}

// Takes `rows` queries, from `first`, through the block of keys that begins at position `start`.
INLINE void attend_block(kind k, int rows, softmax *m, size_t first, size_t size,
                         const uint8_t *keys, size_t start) {
    size_t visible[4], most = 0, vectors = (size_t)chain_vectors(rows);
    for (int r = 0; r < rows; r++) {
        visible[r] = min_size(PAGE, m->lengths[first + r] - min_size(start, m->lengths[first + r]));
        most = visible[r] > most ? visible[r] : most;
    }
    if (!most) return;

    float scores[4][PAGE], results[4][MAX_HEAD], peaks[4], totals[4];
    for (size_t key = 0; key < most; key += vectors * LANES)
        chains(rows, (int)vectors, size, m->queries[first], MAX_HEAD, k, keys + key * code_bytes(k),
               PAGE, m->next + key * size * code_bytes(k), &scores[0][key], PAGE, false);
    for (int r = 0; r < rows; r++) totals[r] = weigh(scores[r], visible[r], &peaks[r]);

    const uint8_t *values = keys + PAGE * size * code_bytes(k);
    uintptr_t next = m->next + PAGE * size * code_bytes(k);
    size_t at = 0;
    for (; at + vectors * LANES <= size; at += vectors * LANES)
        chains(rows, (int)vectors, most, scores[0], PAGE, k, values + at * code_bytes(k), size,
               next + at * PAGE * code_bytes(k), &results[0][at], MAX_HEAD, false);
    for (; at < size; at += LANES)
        chains(rows, 1, most, scores[0], PAGE, k, values + at * code_bytes(k), size,
               next + at * PAGE * code_bytes(k), &results[0][at], MAX_HEAD, false);
    for (int r = 0; r < rows; r++)
        if (visible[r]) merge(m, first + r, size, peaks[r], totals[r], results[r]);
}

INLINE void attend_page(kind k, softmax *m, size_t count, size_t size, const uint8_t *keys,
                        size_t start) {
    size_t r = 0;
    for (; r + 4 <= count; r += 4) attend_block(k, 4, m, r, size, keys, start);
    for (; r + 2 <= count; r += 2) attend_block(k, 2, m, r, size, keys, start);
    for (; r < count; r++) attend_block(k, 1, m, r, size, keys, start);
}

// Query `n` of a KV head is head `n % shared` among those that share it, of token `n / shared`.
INLINE size_t query_offset(const op *o, size_t kv_head, size_t n) {
    size_t shared = o->heads / o->kv_heads;
    return n / shared * padded(o->heads * o->head_dim) +
           (kv_head * shared + n % shared) * o->head_dim;
}

KERNEL void attend_sequence(const op *o, const step *s, size_t kv_head, size_t first,
                            size_t count) {
    size_t size = o->head_dim, shared = o->heads / o->kv_heads, longest = 0;
    softmax m;
    for (size_t r = 0; r < count; r++) {
        const float *query = (const float *)o->input + query_offset(o, kv_head, first + r);
        memcpy(m.queries[r], query, size * sizeof(float));
        memset(m.results[r], 0, size * sizeof(float));
        m.peaks[r] = -__builtin_inff();
        m.totals[r] = 0;
        m.lengths[r] = (size_t)s->positions[(first + r) / shared] + 1;
        longest = m.lengths[r] > longest ? m.lengths[r] : longest;
    }
    for (size_t start = 0; start < longest; start += PAGE) {
        const uint8_t *keys = keys_of(o, s, first / shared, start / PAGE, kv_head);
        size_t next = min_size(start + PAGE, longest - 1) / PAGE;
        m.next = (uintptr_t)keys_of(o, s, first / shared, next, kv_head);
        if (o->kind == F16) {
            attend_page(F16, &m, count, size, keys, start);
        } else {
            float wide[2 * PAGE * MAX_HEAD];
            prefetch(m.next, head_bytes(o), 0, 1);
            m.next = (uintptr_t)wide; // Which makes the later prefetches idle.
            if (o->kind == INT8) widen_page(INT8, o, keys, wide);
            if (o->kind == INT4) widen_page(INT4, o, keys, wide);
            attend_page(F32, &m, count, size, (const uint8_t *)wide, start);
        }
    }
    for (size_t r = 0; r < count; r++) {
        float *y = (float *)o->output + query_offset(o, kv_head, first + r);
        size_t head = kv_head * shared + (first + r) % shared;
        size_t gate = (first + r) / shared * padded(qkv_width(o)) + (2 * head + 1) * size;
        for (size_t i = 0; i < size; i += LANES) {
            vfloat result = load(&m.results[r][i]) * (1 / m.totals[r]);
            store(y + i, o->gated ? times_sigmoid(result, load((const float *)o->extra + gate + i))
                                  : result);
        }
    }
}

KERNEL void attend(const op *o, const step *s, size_t begin, size_t end) {
    size_t shared = o->heads / o->kv_heads, queries = s->tokens * shared;
    size_t each = queries_per_item(o, s), items = ceil_div(queries, each);
    for (size_t item = begin; item < end; item++) {
        size_t first = item % items * each, last = min_size(first + each, queries);
        for (size_t n = first + 1; n <= last; n++) {
            if (n < last && s->first_pages[n / shared] == s->first_pages[first / shared]) continue;
            attend_sequence(o, s, item / items, first, n - first);
            first = n;
        }
    }
}
