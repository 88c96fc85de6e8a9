// Floats to int8 groups, in the form that the matrix product which follows will want.
#pragma once

// From this many tokens on, it pays to expand sign planes once and use them for every token.
// Measured on Zen 3.
enum { MANY_TOKENS = 4, GROUPS = RUN / GROUP };

INLINE bool uses_tables(kind k, size_t tokens) {
    return k == BINARY || (k == TERNARY && tokens < MANY_TOKENS);
}

INLINE tables *tables_of(const void *input, size_t tokens, size_t token, size_t column) {
    return (tables *)input + (column / RUN * tokens + token) * GROUPS + column % RUN / GROUP;
}

INLINE group *groups_of(const void *input, size_t tokens, size_t token, size_t column,
                        size_t columns) {
    group *first = (group *)tables_of(input, tokens, 0, ceil_div(columns, RUN) * RUN);
    return first + (column / RUN * tokens + token) * GROUPS + column % RUN / GROUP;
}

INLINE float group_peak(const float *x) {
    vfloat peaks = {0};
    for (int i = 0; i < GROUP; i += LANES) peaks = maximum(peaks, magnitude(load(x + i)));
    return largest_lane(peaks);
}

// Turns `count` floats into whole numbers within 127 of zero. Each stage goes over the whole slice,
// so that one group's long latencies overlap the next's.
INLINE void round_slice(const float *x, size_t count, int16_t values[SLICE],
                        float scales[SLICE / GROUP]) {
    float peaks[SLICE / GROUP] = {0}, factors[SLICE / GROUP];
    for (size_t g = 0; g < count / GROUP; g++) peaks[g] = group_peak(x + g * GROUP);
    for (int g = 0; g < SLICE / GROUP; g += LANES) {
        vfloat peak = load(peaks + g);
        vint vanishing = peak < 0x1p-60f;
        store(factors + g, pick(vanishing, (vfloat){0}, 127 / peak));
        store(scales + g, pick(vanishing, (vfloat){0}, peak / 127));
    }
    for (size_t g = 0; g < count / GROUP; g++) {
        for (int i = 0; i < GROUP; i++) {
            union {
                float value;
                int32_t bits;
            } rounded = {x[g * GROUP + i] * factors[g] + ROUNDER};
            values[g * GROUP + i] = (int16_t)rounded.bits;
        }
    }
}

// One token's part of an item.
typedef struct {
    int16_t values[MAX_BLOCK];
    float scales[MAX_BLOCK / GROUP];
} rounded_item;

KERNEL void round_item(const op *o, size_t token, size_t first, size_t count, rounded_item *to) {
    _Alignas(64) float rotated[MAX_BLOCK];
    const float *x = (const float *)o->input + token * padded(o->columns) + first;
    if (o->block) transform(x, (const float *)o->weights + first, o->block, count, rotated);
    for (size_t at = 0; at < count; at += SLICE)
        round_slice((o->block ? rotated : x) + at, min_size(SLICE, count - at), to->values + at,
                    to->scales + at / GROUP);
}

// With `strided`, values are stored in the order 0, 8, 16, 24, 1, 9, ..., as expand_ternary's are.
INLINE void fill_group(const int16_t *values, bool strided, group *g) {
    int16_t sum = 0;
    for (int i = 0; i < GROUP; i++) sum += values[i];
    for (int i = 0; i < GROUP / 4; i++)
        for (int j = 0; j < 4; j++)
            g->values[4 * i + j] = (int8_t)values[strided ? 8 * j + i : 4 * i + j];
    g->sum = sum;
}

INLINE void build_tables(const int16_t *values, tables *t) {
    typedef int16_t entries __attribute__((vector_size(32)));
    typedef uint8_t digits __attribute__((vector_size(16)));
    const entries nibble = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    for (int table = 0; table < GROUP / 4; table++) {
        entries sums = (entries){0} + BIAS / 8;
        UNROLL
        for (int bit = 0; bit < 4; bit++)
            sums += ((nibble >> bit & 1) * 2 - 1) * values[4 * table + bit];
        digits low = __builtin_convertvector(sums, digits) & 31;
        digits high = __builtin_convertvector(sums >> 5, digits);
        memcpy(t->digits[table][0], &low, sizeof low);
        memcpy(t->digits[table][1], &high, sizeof high);
    }
}

// Widening shorts to floats by a zip reorders them. Tokens sit in slots that undo this.
INLINE size_t short_slot(size_t token) {
    size_t within = token % (2 * LANES);
    return token - within + within % LANES / 4 * 8 + within / LANES * 4 + token % 4;
}

// An item is a slice of one strip.
KERNEL void quantize_strips(const op *o, const step *s, size_t begin, size_t end) {
    size_t width = slice_width(o), slices = ceil_div(o->columns, width);
    for (size_t item = begin; item < end; item++) {
        size_t token = item / slices * STRIP, first = item % slices * width;
        size_t count = min_size(width, o->columns - first);
        size_t tokens = min_size(STRIP, s->tokens - token);
        strip_group *to = (strip_group *)o->output + (item / slices * o->columns + first) / GROUP;
        if (tokens < STRIP) memset(to, 0, count / GROUP * sizeof *to);
        for (size_t t = 0; t < tokens; t++) {
            rounded_item x;
            round_item(o, token + t, first, count, &x);
            for (size_t g = 0; g < count / GROUP; g++) {
                to[g].scales[t] = x.scales[g];
                for (int i = 0; i < GROUP; i++)
                    to[g].values[i][short_slot(t)] = x.values[g * GROUP + i];
            }
        }
    }
}

// An item is a slice of one token.
KERNEL void quantize_tokens(const op *o, const step *s, size_t begin, size_t end) {
    size_t width = slice_width(o), slices = ceil_div(o->columns, width), tokens = s->tokens;
    for (size_t item = begin; item < end; item++) {
        size_t token = item / slices, first = item % slices * width;
        size_t count = min_size(width, o->columns - first);
        rounded_item x;
        round_item(o, token, first, count, &x);
        for (size_t at = 0; at < count; at += GROUP) {
            group *g = groups_of(o->output, tokens, token, first + at, o->columns);
            g->scale = x.scales[at / GROUP];
            if (uses_tables(o->kind, tokens))
                build_tables(x.values + at, tables_of(o->output, tokens, token, first + at));
            else
                fill_group(x.values + at, o->kind == TERNARY, g);
        }
    }
}

KERNEL void quantize(const op *o, const step *s, size_t begin, size_t end) {
    (uses_strips(o, s) ? quantize_strips : quantize_tokens)(o, s, begin, end);
}
