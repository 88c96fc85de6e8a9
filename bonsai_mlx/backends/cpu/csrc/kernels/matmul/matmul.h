// The matrix product: output = input @ weights.T + extra, for a range of panels and every token.
//
// A row's total is the sum of its runs, in order. For packed weights, a run is a chain over its
// groups: sum = fma(weight scale * I, group scale, sum). The integer dot product I is exact, so
// each kernel in this folder may find it in its own way.
//
// Unless they go to strips.h, weights stream from memory once, in the order in which they lie.
// Each run of them stays in L1 while the tokens pass.
#pragma once

enum {
    SWEEP = WIDTH < PANEL ? 2 : 4, // Panels that share a token's tables while they are in L1.
    PAIR = WIDTH < PANEL ? 1 : 2,  // Panels that make two vectors of rows.
};

typedef float sweep_totals[SWEEP * PANEL];

INLINE void signs_run(qtype qt, const batch *b, size_t column, size_t count, sweep_totals *totals) {
    const uint8_t *weights = weights_of(b, 0, column);
    size_t g = group_index(&b->input, b->first_token, column);
    size_t stride = panel_bytes(qt, b->op->columns);
    for (size_t token = 0; token < b->tokens; token++, g += GROUPS) {
        const tables *t = b->input.tables + g;
        if (b->panels == PAIR)
            lookup_run(qt, PAIR, weights, stride, lead(qt, b, column), count, t,
                       b->input.groups + g, totals[token]);
        else if (PAIR > 1)
            lookup_run(qt, 1, weights, 0, lead(qt, b, column), count, t, b->input.groups + g,
                       totals[token]);
    }
}

INLINE void shared_signs_run(const batch *b, size_t column, size_t count, sweep_totals *totals) {
    const int tiles = REGISTERS / 8;
    const size_t rows = b->panels * PANEL;
    _Alignas(64) expanded_block blocks[SWEEP * 2];
    for (size_t p = 0; p < b->panels; p++)
        for (size_t at = 0; at < count; at += 128)
            expand_block(weights_of(b, p, column + at), &blocks[2 * p + at / 128]);

    size_t g = group_index(&b->input, b->first_token, column);
    for (size_t token = 0; token < b->tokens; token++, g += GROUPS) {
        for (size_t p = token; p < b->panels; p += b->tokens)
            prefetch((uintptr_t)weights_of(b, p, column) + lead(BINARY, b, column),
                     panel_bytes(BINARY, RUN), 0, 1);
        const tables *t = b->input.tables + g;
        const group *x = b->input.groups + g;
        size_t row = 0;
        for (; row + tiles * WIDTH <= rows; row += tiles * WIDTH)
            shared_lookup_run(tiles, blocks, row, count, t, x, totals[token]);
        for (; WIDTH == PANEL && row < rows; row += WIDTH)
            shared_lookup_run(1, blocks, row, count, t, x, totals[token]);
    }
}

// A token that has no partner takes plain lookups.
INLINE void pairs_run(const batch *b, size_t column, size_t count, sweep_totals *totals) {
    const size_t ahead = lead(TERNARY, b, column);
    for (size_t token = 0; token < b->tokens; token += 2) {
        size_t g = group_index(&b->input, b->first_token + token, column);
        const tables *t = b->input.tables + g;
        const group *x = b->input.groups + g;
        for (size_t p = 0; p < b->panels; p++) {
            const uint8_t *weights = weights_of(b, p, column);
            float *total = &totals[token][p * PANEL];
            if (token + 1 < b->tokens)
                pair_run(weights, ahead, count, t, x, total, SWEEP * PANEL);
            else
                lookup_run(TERNARY, 1, weights, 0, ahead, count, t, x, total);
        }
    }
}

INLINE void bytes_run(qtype qt, const batch *b, size_t column, size_t count, sweep_totals *totals) {
    _Alignas(64) uint8_t gathered[GATHERED_BYTES];
    const uint8_t *weights = weights_of(b, 0, column);
    uintptr_t next = (uintptr_t)weights + lead(qt, b, column);
    if (qt <= TERNARY) gather_words(qt, weights, count, gathered), weights = gathered;
    const group *x = b->input.groups + group_index(&b->input, b->first_token, column);
    size_t t = 0;
    for (; t + TOGETHER <= b->tokens; t += TOGETHER)
        dot_run(qt, TOGETHER, weights, count, x + t * GROUPS, next, totals[t], SWEEP * PANEL);
    for (; t + 2 <= b->tokens; t += 2)
        dot_run(qt, 2, weights, count, x + t * GROUPS, next, totals[t], SWEEP * PANEL);
    if (t < b->tokens) dot_run(qt, 1, weights, count, x + t * GROUPS, next, totals[t], 0);
}

// Multiplies a run of a dense panel, and prefetches the next run. Skips a last panel's padding.
INLINE void dense_tokens(qtype qt, int tokens, const batch *b, size_t first, size_t column,
                         size_t count, sweep_totals *totals) {
    const int vectors = tokens > 2 && REGISTERS < 32 ? 2 : 4;
    const size_t stride = padded(b->op->columns), bytes = vectors * LANES * code_bytes(qt);
    const size_t rows = min_size(PANEL, b->op->rows - b->first_panel * PANEL);
    const float *x = (const float *)b->op->input + (b->first_token + first) * stride + column;
    const uint8_t *weights = weights_of(b, 0, column);
    uintptr_t next = (uintptr_t)weights + panel_bytes(qt, count);
    for (size_t row = 0; row < rows; row += vectors * LANES) {
        vfloat sums[TOGETHER][4] = {0};
        UNROLL_BY_4
        for (size_t i = 0; i < count; i++, next += bytes) {
            prefetch(next, bytes, 0, 1);
            UNROLL
            for (int v = 0; v < vectors; v++) {
                vfloat w = load_dense(qt, weights, i * PANEL + row + v * LANES);
                UNROLL
                for (int t = 0; t < tokens; t++)
                    sums[t][v] = fused(splat(x[t * stride + i]), w, sums[t][v]);
            }
        }
        UNROLL
        for (int i = 0; i < tokens * vectors; i++)
            add_to(&totals[first + i / vectors][row + i % vectors * LANES],
                   sums[i / vectors][i % vectors]);
    }
}

INLINE void dense_run(qtype qt, const batch *b, size_t column, size_t count, sweep_totals *totals) {
    size_t t = 0;
    for (; t + TOGETHER <= b->tokens; t += TOGETHER)
        dense_tokens(qt, TOGETHER, b, t, column, count, totals);
    for (; t < b->tokens; t++) dense_tokens(qt, 1, b, t, column, count, totals);
}

// Separate functions, so that the compiler allocates each inner loop's registers by itself.
#define RUN_KERNEL(name, call)                                                                     \
    KERNEL void name(const batch *b, size_t column, size_t count, sweep_totals *totals) {          \
        call;                                                                                      \
    }
RUN_KERNEL(binary_lookups, signs_run(BINARY, b, column, count, totals))
RUN_KERNEL(binary_shared, shared_signs_run(b, column, count, totals))
RUN_KERNEL(binary_dots, bytes_run(BINARY, b, column, count, totals))
RUN_KERNEL(ternary_lookups, signs_run(TERNARY, b, column, count, totals))
RUN_KERNEL(ternary_shared, pairs_run(b, column, count, totals))
RUN_KERNEL(ternary_dots, bytes_run(TERNARY, b, column, count, totals))
RUN_KERNEL(int4_any, bytes_run(INT4, b, column, count, totals))
RUN_KERNEL(int8_any, bytes_run(INT8, b, column, count, totals))
RUN_KERNEL(f16_any, dense_run(F16, b, column, count, totals))
RUN_KERNEL(bf16_any, dense_run(BF16, b, column, count, totals))
RUN_KERNEL(f32_any, dense_run(F32, b, column, count, totals))

static void (*const run_kernels[METHODS][QTYPES])(const batch *, size_t, size_t, sweep_totals *) = {
    [LOOKUPS] = {binary_lookups, ternary_lookups},
    [SHARED_LOOKUPS] = {binary_shared, ternary_shared},
    [DOTS] = {binary_dots, ternary_dots, int4_any, int8_any, f16_any, bf16_any, f32_any},
};

// The path for a lone token, where finding each run's place in a batch would cost a tenth more.
INLINE void multiply_token(qtype qt, const batch *b) {
    const size_t columns = b->op->columns, stride = panel_bytes(qt, columns);
    const uint8_t *weights = weights_of(b, 0, 0);
    _Alignas(64) float totals[PAIR * PANEL] = {0};
    for (size_t g = 0; g < columns / GROUP; g += GROUPS, weights += panel_bytes(qt, RUN))
        lookup_run(qt, PAIR, weights, stride, lead(qt, b, g * GROUP),
                   min_size(RUN, columns - g * GROUP), b->input.tables + g, b->input.groups + g,
                   totals);
    for (size_t p = 0; p < PAIR; p++) write_totals(b, 0, p, totals + p * PANEL);
}

KERNEL void binary_token(const batch *b) {
    multiply_token(BINARY, b);
}
KERNEL void ternary_token(const batch *b) {
    multiply_token(TERNARY, b);
}

KERNEL void multiply(const batch *b, method m) {
    const op *o = b->op;
#ifdef HAS_TILES
    if (m == DOTS && suits_tiles(b)) {
        tile_kernels[o->qtype](b);
        return;
    }
#endif
    if (suits_unpacking(b)) {
        multiply_unpacked(b);
        return;
    }
    _Alignas(64) sweep_totals totals[BATCH];
    for (size_t t = 0; t < b->tokens; t++)
        for (size_t row = 0; row < b->panels * PANEL; row += PANEL)
            memset(&totals[t][row], 0, PANEL * sizeof(float));
    for (size_t column = 0; column < o->columns; column += RUN)
        run_kernels[m][o->qtype](b, column, min_size(RUN, o->columns - column), totals);
    for (size_t t = 0; t < b->tokens; t++)
        for (size_t p = 0; p < b->panels; p++) write_totals(b, t, p, &totals[t][p * PANEL]);
}

KERNEL void multiply_loose(const op *o, const step *s, size_t token, size_t tokens, size_t panel,
                           size_t end) {
    const method m = s->plan.method;
    const size_t sweep = m == LOOKUPS ? PAIR : m == SHARED_LOOKUPS ? SWEEP : 1;
    for (batch b = {o, loose_in(o->input, o, s), token, tokens, panel}; b.first_panel < end;
         b.first_panel += sweep) {
        b.panels = min_size(sweep, end - b.first_panel);
        if (m == LOOKUPS && b.input.count == 1 && b.panels == PAIR)
            (o->qtype == BINARY ? binary_token : ternary_token)(&b);
        else
            multiply(&b, m);
    }
}

// An item is STRIP_ITEM panels of one strip, and neighbours are taken together to share their
// tables. The last strip's items take the loose tokens too, while their weights are in the cache.
INLINE void multiply_with_strips(const op *o, const step *s, size_t begin, size_t end) {
    size_t panels = ceil_div(o->rows, PANEL), across = ceil_div(panels, STRIP_ITEM);
    for (size_t item = begin, count; item < end; item += count) {
        size_t left = min_size(end - item, across - item % across);
        count = ceil_div(left, ceil_div(left, STRIP_PANELS / STRIP_ITEM));
        batch b = {o, .first_token = item / across * STRIP,
                   .first_panel = item % across * STRIP_ITEM};
        b.tokens = min_size(STRIP, s->plan.in_strips - b.first_token);
        b.panels = min_size(count * STRIP_ITEM, panels - b.first_panel);
        multiply_in_strip(&b);
        if (item / across + 1 == strips(s) && loose_tokens(s))
            multiply_loose(o, s, s->plan.in_strips, loose_tokens(s), b.first_panel,
                           b.first_panel + b.panels);
    }
}

// An item is one or two panels of one batch of tokens.
INLINE void multiply_without_strips(const op *o, const step *s, size_t begin, size_t end) {
    size_t tokens = tokens_per_item(o, s), each = panels_per_item(o, s);
    size_t panels = ceil_div(o->rows, PANEL), across = ceil_div(panels, each);
    for (size_t item = begin, count; item < end; item += count) {
        size_t token = item / across * tokens, first = item % across;
        count = min_size(end - item, across - first);
        multiply_loose(o, s, token, min_size(tokens, s->tokens - token), first * each,
                       min_size((first + count) * each, panels));
    }
}

KERNEL void matmul(const op *o, const step *s, size_t begin, size_t end) {
    if (strips(s))
        multiply_with_strips(o, s, begin, end);
    else
        multiply_without_strips(o, s, begin, end);
}
