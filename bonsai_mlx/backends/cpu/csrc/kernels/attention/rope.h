// What comes before attention: the heads' norms, RoPE, and storing keys and values.
#pragma once

// Normalizes a head if it has a gain, then applies RoPE to each pair (x[i], x[i + rope_dims / 2]).
INLINE void rope_head(const op *o, const float *x, const float *gain, const float *table,
                      float *y) {
    float normalized[MAX_HEAD];
    if (gain) normalize(x, gain, o->epsilon, o->head_dim, normalized);
    const float *restrict from = gain ? normalized : x;
    size_t pairs = o->rope_dims / 2;
    memcpy(y + o->rope_dims, from + o->rope_dims, (o->head_dim - o->rope_dims) * sizeof(float));
    for (size_t i = 0; i < pairs; i++) {
        float a = from[i], b = from[i + pairs], cosine = table[i], sine = table[i + pairs];
        y[i] = __builtin_fmaf(a, cosine, -(b * sine));
        y[i + pairs] = __builtin_fmaf(a, sine, b * cosine);
    }
}

// An item is one token of one KV head. Tokens vary fastest, since their keys share cache lines.
KERNEL void rope(const op *o, const step *s, size_t begin, size_t end) {
    size_t size = o->head_dim, shared = o->heads / o->kv_heads;
    float scale = 1 / __builtin_sqrtf((float)size);
    for (size_t item = begin; item < end; item++) {
        size_t kv_head = item / s->tokens, token = item % s->tokens;
        const float *x = (const float *)o->input + token * padded(qkv_width(o));
        const float *kv = x + qkv_width(o) - 2 * o->kv_heads * size;
        const float *table = s->rope_table + token * o->rope_dims;
        for (size_t head = kv_head * shared; head < (kv_head + 1) * shared; head++) {
            float *query = (float *)o->output + token * padded(o->heads * size) + head * size;
            rope_head(o, x + (o->gated ? 2 : 1) * head * size, o->weights, table, query);
            for (size_t i = 0; i < size; i += LANES) store(query + i, load(query + i) * scale);
        }

        size_t position = (size_t)s->positions[token];
        float key[MAX_HEAD] = {0};
        rope_head(o, kv + kv_head * size, o->extra, table, key);
        store_entry(o, key, kv + (o->kv_heads + kv_head) * size, position % PAGE,
                    head_in_page(o, s, token, position / PAGE, kv_head));
    }
}
