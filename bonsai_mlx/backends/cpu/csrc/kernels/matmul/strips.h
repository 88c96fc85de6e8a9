// 1-bit or ternary weights times a strip of tokens, with a token in each vector lane: for prefill.
//
// Method  For each few columns, patterns.h tabulates the strip's dot product with any weights. A
//         row's group is then six loads and adds in 1-bit, and eight in ternary, for 32 tokens.
//         The sums become floats as in lookup.h, and are added up in matmul.h's order.
// Limits  Filling the tables costs as much as a hundred rows, so they must serve several hundred.
#pragma once

enum {
    STRIP_PANELS = 16, // Panels that share the tables. Their sums lie in L2. Measured on Zen 3.
    STRIP_VECTORS = STRIP * sizeof(int16_t) / WIDTH,
    STRIP_SUMS = STRIP_PANELS * PANEL * STRIP / LANES,
};

// Takes one panel through one pass. A run's chains wait in `sums` from its first pass to its last.
INLINE void strip_pass(qtype qt, int vectors, bool first, bool last, const picks *w,
                       const vshort *entries, const strip_group *x, vfloat *restrict sums,
                       vfloat *restrict totals) {
    const vshort exponent = (vshort){0} + (uint16_t)ROUNDER_HIGH;
    const int floats = 2 * vectors;
    vfloat token_scales[2][2 * STRIP_VECTORS];
    UNROLL
    for (int i = 0; i < pass_groups(qt) * floats; i++)
        token_scales[i / floats][i % floats] = load(x[i / floats].scales + i % floats * LANES);
    NO_UNROLL
    for (size_t row = 0; row < PANEL; row++, sums += floats, totals += floats) {
        vfloat scale = splat(w->scales[row]), offset = splat(w->offsets[row]);
        vfloat chain[2 * STRIP_VECTORS];
        UNROLL
        for (int v = 0; v < floats; v++) chain[v] = first ? (vfloat){0} : sums[v];
        UNROLL
        for (int g = 0; g < pass_groups(qt); g++) {
            vshort dots[STRIP_VECTORS] = {0};
            UNROLL
            for (int chunk = 0; chunk < group_chunks(qt); chunk++) {
                const uint8_t *table =
                    (const void *)(entries + first_entry(qt, g, chunk) * vectors);
                size_t pick = w->bytes[(g * group_chunks(qt) + chunk) / 2][row][chunk % 2];
                UNROLL
                for (int v = 0; v < vectors; v++) {
                    dots[v] += (vshort)load_bytes(table + pick + v * WIDTH);
                    IN_REGISTER(dots[v]);
                }
            }
            UNROLL
            for (int v = 0; v < floats; v++) {
                vfloat shifted = (vfloat)zip_shorts(dots[v / 2], exponent, v % 2);
                chain[v] = fused(fused(shifted, scale, offset), token_scales[g][v], chain[v]);
            }
        }
        UNROLL
        for (int v = 0; v < floats; v++) {
            if (last)
                totals[v] += chain[v];
            else
                sums[v] = chain[v];
        }
    }
}

// Transposes LANES x LANES floats, by swapping blocks across the diagonal at each size.
INLINE void transpose_floats(vfloat v[LANES]) {
    UNROLL
    for (int bit = 0; bit < 4; bit++) {
        UNROLL
        for (int i = 0; i < LANES; i++) {
            int size = 1 << bit;
            if (size >= LANES || i & size) continue;
            vint upper = (lane_numbers() & size) != 0;
            vfloat swapped = pick(upper, partners(v[i + size], size), v[i]);
            v[i + size] = pick(upper, v[i + size], partners(v[i], size));
            v[i] = swapped;
        }
    }
}

// Writes a panel's totals, which are [row][token], to the output, which is [token][row].
INLINE void write_strip(int vectors, const batch *b, size_t panel, const vfloat *totals) {
    for (size_t first = 0; first < b->tokens; first += LANES) {
        _Alignas(64) float rows[LANES][PANEL];
        for (size_t row = 0; row < PANEL; row += LANES) {
            vfloat square[LANES];
            UNROLL
            for (int i = 0; i < LANES; i++)
                square[i] = totals[(row + i) * 2 * vectors + first / LANES];
            transpose_floats(square);
            UNROLL
            for (int t = 0; t < LANES; t++) store(rows[t] + row, square[t]);
        }
        for (size_t t = 0; t < min_size(LANES, b->tokens - first); t++)
            write_totals(b, first + t, panel, rows[t]);
    }
}

INLINE void multiply_strip(qtype qt, int vectors, const batch *b) {
    _Alignas(64) vshort entries[MAX_ENTRIES * STRIP_VECTORS];
    _Alignas(64) vfloat sums[STRIP_SUMS], totals[STRIP_SUMS];
    _Alignas(64) picks w;
    const size_t groups = b->op->columns / GROUP, stride = pass_groups(qt);
    const size_t lanes = 2 * vectors * LANES, panel_sums = PANEL * lanes / LANES;
    const strip_group *x = (const strip_group *)b->op->input + b->first_token / STRIP * groups;

    memset(totals, 0, b->panels * panel_sums * sizeof(vfloat));
    for (size_t g = 0; g < groups; g += stride, x += stride) {
        for (int i = 0; i < pass_groups(qt); i++) fill_entries(qt, vectors, x, i, entries);
        // A run has four groups or more, so no pass is both first and last.
        bool first = g % GROUPS == 0, last = (g + stride) % GROUPS == 0 || g + stride == groups;
        for (size_t p = 0; p < b->panels; p++) {
            const uint8_t *block = weights_of(b, p, g * GROUP);
            read_picks(qt, vectors, block, g % 4, &w);
            prefetch((uintptr_t)block + block_bytes(qt), block_bytes(qt), g % 4 / stride,
                     4 / stride);
            vfloat *sum = sums + p * panel_sums, *total = totals + p * panel_sums;
            if (first)
                strip_pass(qt, vectors, true, false, &w, entries, x, sum, total);
            else if (last)
                strip_pass(qt, vectors, false, true, &w, entries, x, sum, total);
            else
                strip_pass(qt, vectors, false, false, &w, entries, x, sum, total);
        }
    }
    for (size_t p = 0; p < b->panels; p++) write_strip(vectors, b, p, totals + p * panel_sums);
}

#define STRIP_KERNEL(name, qt, vectors)                                                            \
    KERNEL void name(const batch *b) {                                                             \
        multiply_strip(qt, vectors, b);                                                            \
    }
STRIP_KERNEL(binary_strip, BINARY, STRIP_VECTORS)
STRIP_KERNEL(ternary_strip, TERNARY, STRIP_VECTORS)
STRIP_KERNEL(binary_half_strip, BINARY, (STRIP_VECTORS + 1) / 2)
STRIP_KERNEL(ternary_half_strip, TERNARY, (STRIP_VECTORS + 1) / 2)

KERNEL void multiply_in_strip(const batch *b) {
    static void (*const kernels[2][2])(const batch *) = {{binary_half_strip, binary_strip},
                                                         {ternary_half_strip, ternary_strip}};
    kernels[b->op->qtype][b->tokens > STRIP / 2](b);
}
