// How one head's keys and values lie in a page.
//
// Keys have their 64 positions adjacent, and values their dimensions, so that attention's lanes
// need no shuffle in either product. F16 holds halves. INT8 and INT4 hold each position's signed
// codes (in INT4, dimensions i and i + 16 of a group share a byte), and after all the codes a half
// scale for each 32 dimensions, [group][position].
#pragma once

INLINE uint8_t *keys_of(const op *o, const step *s, size_t token, size_t page, size_t kv_head) {
    uint8_t *start = s->pages[(size_t)s->first_pages[token] + page];
    return start + (o->layer * o->kv_heads + kv_head) * head_bytes(o);
}

INLINE size_t code_count(const op *o) {
    return o->qtype == INT4 ? o->head_dim / 2 : o->head_dim;
}

// Q8_0 maps the largest magnitude to 127. Q4_0 maps the extreme, with its sign, to -8.
INLINE half encode_group(qtype qt, const float *x, int8_t codes[GROUP]) {
    float high = x[0], low = x[0], level = qt == INT8 ? 127 : -8, top = qt == INT8 ? 127 : 7;
    for (int i = 1; i < GROUP; i++) high = x[i] > high ? x[i] : high, low = x[i] < low ? x[i] : low;
    float peak = high > -low ? high : qt == INT8 ? -low : low;
    bool vanishing = __builtin_fabsf(peak) < 0x1p-60f;
    float factor = vanishing ? 0 : level / peak;
    for (int i = 0; i < GROUP; i++) {
        float code = x[i] * factor + ROUNDER - ROUNDER;
        codes[i] = (int8_t)(code < top ? code : top);
    }
    half scale[LANES];
    store_halves(scale, splat(vanishing ? 0 : peak / level));
    return scale[0];
}

// Quantizes one head's key or value, and writes it at its index within the page.
INLINE void store_head(const op *o, const float *x, size_t kv_index, bool is_key, uint8_t *to) {
    float clamped[MAX_HEAD];
    for (size_t i = 0; i < o->head_dim; i += LANES)
        store(clamped + i, -maximum(-maximum(load(x + i), splat(-65504)), splat(-65504)));
    size_t count = code_count(o), first = is_key ? kv_index : kv_index * count,
           stride = is_key ? PAGE : 1;
    if (o->qtype == F16) {
        half rounded[MAX_HEAD];
        for (size_t i = 0; i < count; i += LANES) store_halves(rounded + i, load(clamped + i));
        for (size_t i = 0; i < count; i++) ((half *)to)[first + i * stride] = rounded[i];
        return;
    }
    size_t each = code_bytes(o->qtype);
    for (size_t g = 0; g < o->head_dim / GROUP; g++) {
        int8_t codes[GROUP];
        ((half *)(to + PAGE * count))[g * PAGE + kv_index] =
            encode_group(o->qtype, clamped + g * GROUP, codes);
        for (size_t i = 0; i < each; i++)
            to[first + (g * each + i) * stride] =
                (uint8_t)(o->qtype == INT8 ? codes[i] : (codes[i] & 15) + codes[i + 16] * 16);
    }
}

// Dequantizes a vector of consecutive values. For INT4, `upper` says which nibbles hold them.
INLINE vfloat cached_values(qtype qt, const uint8_t *from, bool upper, vfloat scales) {
    if (qt == F16) return load_halves((const half *)from);
    vint codes = load_codes(from);
    if (qt == INT4) codes = upper ? codes >> 4 : ((codes & 15) ^ 8) - 8;
    return __builtin_convertvector(codes, vfloat) * scales;
}

INLINE size_t code_size(qtype qt) {
    return qt == F16 ? sizeof(half) : 1;
}

// Where a dimension's code is, among those of one position.
INLINE size_t code_index(qtype qt, size_t dimension) {
    return qt == INT4 ? dimension / GROUP * 16 + dimension % 16 : dimension;
}
