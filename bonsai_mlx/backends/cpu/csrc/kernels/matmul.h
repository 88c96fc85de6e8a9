// The matrix product: output = input @ weights.T + extra, for a range of panels and every token.
//
// A row's total is the sum of its runs, in order. For packed weights, a run is a chain over its
// groups: sum = fma(weight scale * I, group scale, sum). The integer dot product I is exact, so
// lookup.h, dots.h and strips.h may each find it in their own way.
//
// Unless they go to strips.h, weights stream from memory once, in the order in which they lie.
// Each run of them stays in L1 while the tokens pass.
#pragma once

enum {
    BATCH = 128,  // Tokens that pass over a run.
    TOGETHER = 4, // Tokens that share each load of a weight.
    SWEEP = 4,    // Panels that share a token's tables while they are in L1.
};

typedef float sweep_totals[SWEEP * PANEL];

INLINE void signs_run(kind k, bool expand, const batch *b, size_t column, size_t count,
                      sweep_totals *totals) {
    _Alignas(64) uint8_t expanded[SWEEP][2 * NIBBLE_BLOCK];
    const uint8_t *weights[SWEEP];
    for (size_t p = 0; p < b->panels; p++) {
        weights[p] = expand ? expanded[p] : weights_of(b, p, column);
        if (expand) expand_nibbles(weights_of(b, p, column), count, expanded[p]);
    }
    const tables *t = tables_of(b->op->input, b->all_tokens, b->first_token, column);
    const group *x = groups_of(b->op->input, b->all_tokens, b->first_token, column, b->op->columns);
    for (size_t token = 0; token < b->tokens; token++, t += GROUPS, x += GROUPS)
        for (size_t p = 0; p < b->panels; p++)
            lookup_run(k, expand, weights[p], count, t, x, &totals[token][p * PANEL]);
}

INLINE void bytes_run(kind k, const batch *b, size_t column, size_t count, sweep_totals *totals) {
    _Alignas(64) uint8_t expanded[PANEL * (RUN + GROUPS * sizeof(half))];
    if (k == TERNARY) expand_ternary(weights_of(b, 0, column), count, expanded);
    const uint8_t *weights = k == TERNARY ? expanded : weights_of(b, 0, column);
    const group *x = groups_of(b->op->input, b->all_tokens, b->first_token, column, b->op->columns);
    size_t t = 0;
    for (; t + TOGETHER <= b->tokens; t += TOGETHER)
        dot_run(k, TOGETHER, weights, count, x + t * GROUPS, totals[t], SWEEP * PANEL);
    for (; t < b->tokens; t++) dot_run(k, 1, weights, count, x + t * GROUPS, totals[t], 0);
}

INLINE void dense_tokens(kind k, int tokens, const batch *b, size_t t, size_t column, size_t count,
                         sweep_totals *totals) {
    size_t stride = padded(b->op->columns);
    const float *x = (const float *)b->op->input + (b->first_token + t) * stride + column;
    const uint8_t *weights = weights_of(b, 0, column);
    uintptr_t next = (uintptr_t)weights + panel_bytes(k, count);
    for (size_t row = 0; row < PANEL; row += chain_vectors(tokens) * LANES)
        chains(tokens, chain_vectors(tokens), count, x, stride, k, weights + row * code_bytes(k),
               PANEL, next + row * count * code_bytes(k), &totals[t][row], SWEEP * PANEL, true);
}

INLINE void dense_run(kind k, const batch *b, size_t column, size_t count, sweep_totals *totals) {
    size_t t = 0;
    for (; t + TOGETHER <= b->tokens; t += TOGETHER)
        dense_tokens(k, TOGETHER, b, t, column, count, totals);
    for (; t < b->tokens; t++) dense_tokens(k, 1, b, t, column, count, totals);
}

// Separate functions, so that the compiler allocates each inner loop's registers by itself.
#define RUN_KERNEL(name, call)                                                                     \
    KERNEL void name(const batch *b, size_t column, size_t count, sweep_totals *totals) {          \
        call;                                                                                      \
    }
RUN_KERNEL(binary_few, signs_run(BINARY, false, b, column, count, totals))
RUN_KERNEL(binary_many, signs_run(BINARY, true, b, column, count, totals))
RUN_KERNEL(ternary_few, signs_run(TERNARY, false, b, column, count, totals))
RUN_KERNEL(ternary_many, bytes_run(TERNARY, b, column, count, totals))
RUN_KERNEL(int4_any, bytes_run(INT4, b, column, count, totals))
RUN_KERNEL(int8_any, bytes_run(INT8, b, column, count, totals))
RUN_KERNEL(f16_any, dense_run(F16, b, column, count, totals))
RUN_KERNEL(bf16_any, dense_run(BF16, b, column, count, totals))
RUN_KERNEL(f32_any, dense_run(F32, b, column, count, totals))

KERNEL void multiply(const batch *b, bool many) {
    static void (*const kernels[KINDS][2])(const batch *, size_t, size_t, sweep_totals *) = {
        {binary_few, binary_many}, {ternary_few, ternary_many}, {int4_any, int4_any},
        {int8_any, int8_any},      {f16_any, f16_any},          {bf16_any, bf16_any},
        {f32_any, f32_any},
    };
    const op *o = b->op;
    _Alignas(64) sweep_totals totals[BATCH];
    for (size_t t = 0; t < b->tokens; t++)
        for (size_t row = 0; row < b->panels * PANEL; row += PANEL)
            memset(&totals[t][row], 0, PANEL * sizeof(float));
    for (size_t column = 0; column < o->columns; column += RUN)
        kernels[o->kind][many](b, column, min_size(RUN, o->columns - column), totals);
    for (size_t t = 0; t < b->tokens; t++)
        for (size_t p = 0; p < b->panels; p++) write_totals(b, t, p, &totals[t][p * PANEL]);
}

KERNEL void multiply_panels(const op *o, const step *s, size_t begin, size_t end) {
    bool many = s->tokens >= MANY_TOKENS;
    size_t sweep = many && o->kind == BINARY ? SWEEP : 1;
    for (size_t panel = begin; panel < end; panel += sweep)
        for (size_t token = 0; token < s->tokens; token += BATCH)
            multiply(&(batch){o, s->tokens, token, min_size(BATCH, s->tokens - token), panel,
                              min_size(sweep, end - panel)},
                     many);
}

// Decode, in which finding each run's place in a batch would cost a twentieth of the time.
INLINE void multiply_token(kind k, const op *o, size_t begin, size_t end) {
    const batch b = {o, 1, 0, 1, begin, end - begin};
    const tables *t = tables_of(o->input, 1, 0, 0);
    const group *x = groups_of(o->input, 1, 0, 0, o->columns);
    const uint8_t *weights = weights_of(&b, 0, 0);
    for (size_t p = 0; p < b.panels; p++) {
        _Alignas(64) float totals[PANEL] = {0};
        for (size_t g = 0; g < o->columns / GROUP; g += GROUPS) {
            size_t count = min_size(RUN, o->columns - g * GROUP);
            lookup_run(k, false, weights, count, t + g, x + g, totals);
            weights += panel_bytes(k, count);
        }
        write_totals(&b, 0, p, totals);
    }
}

KERNEL void binary_token(const op *o, size_t begin, size_t end) {
    multiply_token(BINARY, o, begin, end);
}
KERNEL void ternary_token(const op *o, size_t begin, size_t end) {
    multiply_token(TERNARY, o, begin, end);
}

KERNEL void matmul(const op *o, const step *s, size_t begin, size_t end) {
    if (uses_strips(o, s))
        multiply_strips(o, s, begin, end);
    else if (s->tokens > 1 || o->kind > TERNARY)
        multiply_panels(o, s, begin, end);
    else
        (o->kind == BINARY ? binary_token : ternary_token)(o, begin, end);
}
