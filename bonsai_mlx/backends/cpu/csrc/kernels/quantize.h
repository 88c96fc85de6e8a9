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
    for (int i = 0; i < GROUP; i += LANES)
        peaks = maximum(peaks, (vfloat)((vint)load(x + i) & INT32_MAX));
    return largest_lane(peaks);
}

// With `strided`, values are stored in the order 0, 8, 16, 24, 1, 9, ..., as expand_ternary's are.
INLINE void quantize_group(const float *x, float peak, bool strided, group *g, int16_t *values) {
    bool vanishing = peak < 0x1p-60f;
    float factor = vanishing ? 0 : 127 / peak;
    int16_t sum = 0;
    for (int i = 0; i < GROUP; i++) {
        union {
            float value;
            int32_t bits;
        } rounded = {x[i] * factor + ROUNDER};
        values[i] = (int16_t)rounded.bits;
        sum += values[i];
    }
    for (int i = 0; i < GROUP / 4; i++)
        for (int j = 0; j < 4; j++)
            g->values[4 * i + j] = (int8_t)values[strided ? 8 * j + i : 4 * i + j];
    g->scale = vanishing ? 0 : peak / 127;
    g->sum = sum;
}

INLINE void build_tables(const int16_t *values, tables *t) {
    typedef int16_t entries __attribute__((vector_size(32)));
    typedef uint8_t digits __attribute__((vector_size(16)));
    const entries nibble = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    for (int table = 0; table < GROUP / 4; table++) {
        entries sums = (entries){0} + 512;
        UNROLL
        for (int bit = 0; bit < 4; bit++)
            sums += ((nibble >> bit & 1) * 2 - 1) * values[4 * table + bit];
        digits low = __builtin_convertvector(sums, digits) & 31;
        digits high = __builtin_convertvector(sums >> 5, digits);
        memcpy(t->digits[table][0], &low, sizeof low);
        memcpy(t->digits[table][1], &high, sizeof high);
    }
}

// Each stage goes over the whole slice, so that one group's long latencies overlap the next's.
KERNEL void quantize(const op *o, const step *s, size_t begin, size_t end) {
    size_t slices = ceil_div(o->columns, SLICE), tokens = s->tokens;
    bool tabled = uses_tables(o->kind, tokens);
    for (size_t item = begin; item < end; item++) {
        size_t token = item / slices, first = item % slices * SLICE;
        size_t count = min_size(SLICE, o->columns - first);
        const float *x = (const float *)o->input + token * padded(o->columns) + first;
        float peaks[SLICE / GROUP];
        int16_t values[SLICE];
        for (size_t at = 0; at < count; at += GROUP) peaks[at / GROUP] = group_peak(x + at);
        for (size_t at = 0; at < count; at += GROUP)
            quantize_group(x + at, peaks[at / GROUP], o->kind == TERNARY && !tabled,
                           groups_of(o->output, tokens, token, first + at, o->columns),
                           values + at);
        for (size_t at = 0; tabled && at < count; at += GROUP)
            build_tables(values + at, tables_of(o->output, tokens, token, first + at));
    }
}
