// Quantizes activations to int8 groups, laid out for the matrix product that follows.
#pragma once

enum { GROUPS = RUN / GROUP };

// The loose tokens of a quantized input: those that are not in strips.
typedef struct {
    tables *tables;
    group *groups;
    size_t first, count;
} loose;

INLINE loose loose_in(const void *input, const op *o, const step *s) {
    size_t first = s->plan.in_strips, count = s->tokens - first;
    size_t runs = ceil_div(o->columns, RUN);
    tables *t = (tables *)((const uint8_t *)input + first * runs * QUANTIZED_RUN_BYTES);
    return (loose){t, (group *)(t + runs * count * GROUPS), first, count};
}

INLINE size_t group_index(const loose *x, size_t token, size_t column) {
    return (column / RUN * x->count + token - x->first) * GROUPS + column % RUN / GROUP;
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

// The quantized values of one token within an item.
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

// The zero point. A weight is its code minus this, or in 1-bit twice its code minus this.
INLINE uint8_t zero_code(qtype qt) {
    return qt <= TERNARY ? 1 : qt == INT4 ? 8 : INT8_ZERO;
}

// For 1-bit and ternary weights, values are stored in the order 0, 8, 16, 24, 1, 9, ..., as
// gather_words leaves the codes.
INLINE void fill_group(qtype qt, const int16_t *values, group *g) {
    const bool strided = qt <= TERNARY;
    int16_t sum = 0;
    for (int i = 0; i < GROUP; i++) sum += values[i];
    for (int i = 0; i < GROUP / 4; i++)
        for (int j = 0; j < 4; j++)
            g->values[4 * i + j] = (int8_t)values[strided ? 8 * j + i : 4 * i + j];
    g->excess = zero_code(qt) * sum;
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

// A token's place in its strip. Widening shorts to floats by a zip reorders the lanes, so tokens
// are stored in the order that undoes this.
INLINE size_t token_place(size_t token) {
    size_t within = token % (2 * LANES);
    return token - within + within % LANES / 4 * 8 + within / LANES * 4 + token % 4;
}

INLINE void quantize_strip(const op *o, const step *s, size_t strip, size_t first, size_t count) {
    size_t tokens = min_size(STRIP, s->plan.in_strips - strip * STRIP);
    strip_group *to = (strip_group *)o->output + (strip * o->columns + first) / GROUP;
    if (tokens < STRIP) memset(to, 0, count / GROUP * sizeof *to);
    for (size_t t = 0; t < tokens; t++) {
        rounded_item x;
        round_item(o, strip * STRIP + t, first, count, &x);
        for (size_t g = 0; g < count / GROUP; g++) {
            to[g].scales[t] = x.scales[g];
            for (int i = 0; i < GROUP; i++)
                to[g].values[i][token_place(t)] = x.values[g * GROUP + i];
        }
    }
}

INLINE void quantize_token(const op *o, const step *s, size_t index, size_t first, size_t count) {
    loose to = loose_in(o->output, o, s);
    rounded_item x;
    round_item(o, to.first + index, first, count, &x);
    for (size_t at = 0; at < count; at += GROUP) {
        size_t g = group_index(&to, to.first + index, first + at);
        to.groups[g].scale = x.scales[at / GROUP];
        if (s->plan.method != DOTS)
            build_tables(x.values + at, to.tables + g);
        else
            fill_group(o->qtype, x.values + at, to.groups + g);
    }
}

// An item is a slice of one strip, or of one loose token.
KERNEL void quantize(const op *o, const step *s, size_t begin, size_t end) {
    size_t width = slice_width(o), slices = ceil_div(o->columns, width);
    for (size_t item = begin; item < end; item++) {
        size_t n = item / slices, first = item % slices * width;
        size_t count = min_size(width, o->columns - first);
        if (n < strips(s))
            quantize_strip(o, s, n, first, count);
        else
            quantize_token(o, s, n - strips(s), first, count);
    }
}
