// Multiplies one Q8_0 or dense panel by many tokens. Groups are laid out as for dots.h.
//
// Method  One run of a band of rows is unpacked once into L1, in the form that the multiplies take.
//         The tokens then pass a few at a time, while the next run of weights is prefetched.
#pragma once

enum { MANY_TOKENS = 32 }; // The fewest that make up for the unpacking. Measured on Zen 5.

// Prefetches the share of the next run that falls to some tokens of one band.
INLINE void prefetch_share(qtype qt, const batch *b, size_t column, size_t count, size_t row,
                           size_t token, int tokens) {
    const size_t passes = PANEL / BAND * b->tokens, pass = row / BAND * b->tokens + token;
    const size_t bytes = ceil_div(panel_bytes(qt, RUN) / 64, passes) * 64;
    const uintptr_t next = (uintptr_t)weights_of(b, 0, column) + panel_bytes(qt, count);
    if (pass * bytes < panel_bytes(qt, RUN)) prefetch(next + pass * bytes, tokens * bytes, 0, 1);
}

// Adds each token's sums to its totals, which lie PANEL apart.
INLINE void add_bands(int tokens, band *sums, float *totals) {
    UNROLL
    for (int t = 0; t < tokens; t++) {
        UNROLL
        for (int v = 0; v < BAND_VECTORS; v++) add_to(totals + t * PANEL + v * LANES, sums[t][v]);
    }
}

// If the tier prefers dot_word, both sides are widened to 16 bits, and a word takes two steps.
#ifdef PREFERS_DOT_WORD
enum { WIDENS = true };
#else
enum { WIDENS = false };
#endif
enum { STEPS = GROUP / 4 << WIDENS };

// One group of a band of Q8_0 rows.
typedef struct {
    vint steps[STEPS][BAND_VECTORS];
    band scales, offsets;
} unpacked_group;

INLINE void unpack_group(const uint8_t *block, size_t row, unpacked_group *to) {
    UNROLL
    for (int i = 0; i < STEPS; i++) {
        UNROLL
        for (int v = 0; v < BAND_VECTORS; v++) {
            const uint8_t *words = block + PANEL * sizeof(half) + 4 * row + v * WIDTH;
            vbyte codes = codes_of(INT8, words, i % (GROUP / 4));
            to->steps[i][v] = WIDENS ? part_of(codes, i / (GROUP / 4), true) : (vint)codes;
        }
    }
    UNROLL
    for (int v = 0; v < BAND_VECTORS; v++) {
        to->scales[v] = load_halves((const half *)block + row + v * LANES);
        to->offsets[v] = to->scales[v] * -ROUNDER;
    }
}

// Lists a group's even values and then its odd ones, in the order of the weights' steps.
INLINE void widen_group(const group *x, int32_t steps[STEPS]) {
    for (size_t at = 0; at < GROUP; at += WIDTH) {
        UNROLL
        for (int part = 0; part < PARTS; part++)
            store_bytes((uint8_t *)steps + part * GROUP + at,
                        (vbyte)part_of(load_bytes((const uint8_t *)x->values + at), part, true));
    }
}

// A dot product starts from ROUNDER's bits, and so ends as the float ROUNDER + I. One fma then
// gives scale * I, rounded once, since scale * ROUNDER is exact.
INLINE void multiply_groups(int tokens, const unpacked_group *w, size_t groups, const group *x,
                            float *totals) {
    _Alignas(64) int32_t widened[GROUPS][TOGETHER][STEPS];
    for (size_t g = 0; WIDENS && g < groups; g++)
        for (int t = 0; t < tokens; t++) widen_group(x + t * GROUPS + g, widened[g][t]);
    band sums[TOGETHER];
    clear_bands(tokens, sums);
    NO_UNROLL
    for (size_t g = 0; g < groups; g++, w++, x++) {
        vint dots[TOGETHER][BAND_VECTORS];
        UNROLL
        for (int t = 0; t < tokens; t++) {
            vint start =
                (vint)splat(ROUNDER) - ((vint){0} + (INT8_ZERO ? x[t * GROUPS].excess : 0));
            UNROLL
            for (int v = 0; v < BAND_VECTORS; v++) dots[t][v] = start;
        }
        UNROLL
        for (int i = 0; i < STEPS; i++) {
            UNROLL
            for (int t = 0; t < tokens; t++) {
                UNROLL
                for (int v = 0; v < BAND_VECTORS; v++) {
                    vint codes = w->steps[i][v];
                    dots[t][v] = WIDENS ? dot_word(dots[t][v], codes, widened[g][t][i], true)
                                        : dot_bytes(dots[t][v], (vbyte)codes, x + t * GROUPS, i);
                    IN_REGISTER(dots[t][v]);
                }
            }
        }
        UNROLL
        for (int v = 0; v < BAND_VECTORS; v++) {
            UNROLL
            for (int t = 0; t < tokens; t++)
                sums[t][v] = fused(fused((vfloat)dots[t][v], w->scales[v], w->offsets[v]),
                                   splat(x[t * GROUPS].scale), sums[t][v]);
        }
    }
    add_bands(tokens, sums, totals);
}

KERNEL void unpacked_bytes_run(const batch *b, size_t column, size_t count, float totals[][PANEL]) {
    const size_t groups = count / GROUP;
    const group *x = b->input.groups + group_index(&b->input, b->first_token, column);
    unpacked_group w[GROUPS];
    for (size_t row = 0; row < PANEL; row += BAND) {
        for (size_t g = 0; g < groups; g++)
            unpack_group(weights_of(b, 0, column) + g * block_bytes(INT8), row, &w[g]);
        size_t t = 0;
        for (; t + TOGETHER <= b->tokens; t += TOGETHER) {
            prefetch_share(INT8, b, column, count, row, t, TOGETHER);
            multiply_groups(TOGETHER, w, groups, x + t * GROUPS, &totals[t][row]);
        }
        for (; t < b->tokens; t++) multiply_groups(1, w, groups, x + t * GROUPS, &totals[t][row]);
    }
}

INLINE void unpack_floats(qtype qt, const uint8_t *weights, size_t row, size_t count, band *to) {
    for (size_t i = 0; i < count; i++) {
        UNROLL
        for (int v = 0; v < BAND_VECTORS; v++)
            to[i][v] = load_dense(qt, weights, i * PANEL + row + v * LANES);
    }
}

// The tokens' inputs lie `width` apart. The next tokens' inputs are prefetched.
INLINE void multiply_floats(int tokens, band *w, size_t count, const float *x, size_t width,
                            float *totals) {
    band sums[BAND_ROWS];
    clear_bands(tokens, sums);
    for (size_t at = 0; at < count; at += 16) {
        UNROLL
        for (int t = 0; t < tokens; t++)
            prefetch((uintptr_t)(x + at) + (tokens + t) * width * sizeof(float), 64, 0, 1);
        multiply_bands(tokens, (scalars){x + at, width, 1}, w + at, 16, sums);
    }
    add_bands(tokens, sums, totals);
}

KERNEL void unpacked_floats_run(const batch *b, size_t column, size_t count,
                                float totals[][PANEL]) {
    const qtype qt = b->op->qtype;
    const size_t width = padded(b->op->columns);
    const size_t rows = min_size(PANEL, b->op->rows - b->first_panel * PANEL);
    const float *x = (const float *)b->op->input + b->first_token * width + column;
    const uint8_t *weights = weights_of(b, 0, column);
    band w[RUN];
    for (size_t row = 0; row < rows; row += BAND) {
        switch (qt) {
        case F16: unpack_floats(F16, weights, row, count, w); break;
        case BF16: unpack_floats(BF16, weights, row, count, w); break;
        default: unpack_floats(F32, weights, row, count, w); break;
        }
        size_t t = 0;
        for (; t + BAND_ROWS <= b->tokens; t += BAND_ROWS) {
            prefetch_share(qt, b, column, count, row, t, BAND_ROWS);
            multiply_floats(BAND_ROWS, w, count, x + t * width, width, &totals[t][row]);
        }
        for (; t + 2 <= b->tokens; t += 2)
            multiply_floats(2, w, count, x + t * width, width, &totals[t][row]);
        if (t < b->tokens) multiply_floats(1, w, count, x + t * width, width, &totals[t][row]);
    }
}

// AVX-512's band of floats would outgrow L1, and is no faster than matmul.h's dense_run.
INLINE bool suits_unpacking(const batch *b) {
    const qtype qt = b->op->qtype;
    return b->tokens >= MANY_TOKENS && (qt == INT8 || (is_dense(qt) && WIDTH < 64));
}

KERNEL void multiply_unpacked(const batch *b) {
    const size_t columns = b->op->columns;
    _Alignas(64) float totals[BATCH][PANEL];
    memset(totals, 0, b->tokens * sizeof *totals);
    for (size_t at = 0; at < columns; at += RUN)
        (b->op->qtype == INT8 ? unpacked_bytes_run
                              : unpacked_floats_run)(b, at, min_size(RUN, columns - at), totals);
    for (size_t t = 0; t < b->tokens; t++) write_totals(b, t, 0, totals[t]);
}
