// Multiplies one run of one panel by a few tokens, with dot products of four bytes.
//
// Layout  Each group has its 64 scales, then [bits per weight][64 rows][4 bytes]. Q8_0 and Q4_0 are
//         stored that way. 1-bit and ternary weights are gathered into it, a run at a time.
// Method  A shift and a mask take four codes from a row's word, and every token uses them.
#pragma once

INLINE int weight_bits(qtype qt) {
    return (int)(code_bytes(qt) * 8 / block_columns(qt));
}

INLINE size_t word_group_bytes(qtype qt) {
    return PANEL * (sizeof(half) + 4 * (size_t)weight_bits(qt));
}

enum { GATHERED_BYTES = GROUPS * PANEL * (sizeof(half) + 8) }; // For a run.

INLINE void gather_words(qtype qt, const uint8_t *block, size_t columns, uint8_t *to) {
    const int planes = weight_bits(qt);
    for (size_t g = 0; g < columns / GROUP; g++, to += word_group_bytes(qt)) {
        const uint8_t *from = block + g / 4 * block_bytes(qt);
        const uint8_t *signs = from + PANEL * (sizeof(half) + g % 4 * 4 * planes);
        for (size_t at = 0; at < PANEL * sizeof(half); at += WIDTH)
            store_bytes(to + at, load_bytes(from + at));
        for (size_t tile = 0; tile < PANEL; tile += WIDTH) {
            UNROLL
            for (int odd = 0; odd < planes; odd++) {
                vbyte codes[4]; // Adding two planes gives two-bit codes for every other column.
                UNROLL
                for (int i = 0; i < 4; i++) {
                    vshort a = (vshort)load_bytes(signs + planes * i * PANEL + tile);
                    vshort b = (vshort)load_bytes(signs + (planes * (i + 1) - 1) * PANEL + tile);
                    codes[i] =
                        (vbyte)(qt == BINARY ? a : (a >> odd & 0x5555) + (b >> odd & 0x5555));
                }
                UNROLL
                for (int v = 0; v < 4; v++) {
                    vshort rows = zip_shorts((vshort)zip_bytes(codes[0], codes[1], v / 2),
                                             (vshort)zip_bytes(codes[2], codes[3], v / 2), v % 2);
                    store_bytes(to + PANEL * (sizeof(half) + 4 * odd) + 4 * tile + v * WIDTH,
                                (vbyte)rows);
                }
            }
        }
    }
}

INLINE vbyte codes_of(qtype qt, const uint8_t *words, int word) {
    const int bits = weight_bits(qt);
    vshort packed = (vshort)load_bytes(words + word % bits * 4 * PANEL);
    if (qt == INT8) return (vbyte)packed + INT8_ZERO;
    return (vbyte)(packed >> word / bits * bits & (uint16_t)(0x0101 * ((1 << bits) - 1)));
}

// Token t's groups start at x + t * GROUPS, and its totals at totals + t * stride. The run of
// weights at `next` is prefetched.
INLINE void dot_run(qtype qt, int tokens, const uint8_t *weights, size_t columns, const group *x,
                    uintptr_t next, float *totals, size_t stride) {
    // A lone token takes the whole panel in one pass, so that memory is read in order.
    const int vectors = tokens == 1 && qt > TERNARY ? PANEL / LANES : tokens > 2 ? 2 : 4;
    const size_t pass = vectors * LANES, passes = PANEL / pass;
    for (size_t row = 0; row < PANEL; row += pass) {
        vfloat sums[TOGETHER][PANEL / LANES] = {0};
        NO_UNROLL
        for (size_t g = 0; g < columns / GROUP; g++) {
            const uint8_t *block = weights + g * word_group_bytes(qt);
            const uint8_t *words = block + PANEL * sizeof(half) + 4 * row;
            prefetch(next, panel_bytes(qt, RUN), row / pass * GROUPS + g, passes * GROUPS);
            vint dots[TOGETHER][PANEL / LANES] = {0};
            UNROLL
            for (int word = 0; word < GROUP / 4; word++) {
                UNROLL
                for (int v = 0; v < vectors; v++) {
                    vbyte w = codes_of(qt, words + v * WIDTH, word);
                    UNROLL
                    for (int t = 0; t < tokens; t++) {
                        const group *own = &x[t * GROUPS + g];
                        dots[t][v] = qt == INT8 ? dot_bytes(dots[t][v], w, own, word)
                                                : dot_small(dots[t][v], w, own, word);
                        IN_REGISTER(dots[t][v]);
                        IN_REGISTER(w);
                    }
                }
            }
            UNROLL
            for (int i = 0; i < vectors * tokens; i++) {
                int v = i / tokens, t = i % tokens;
                const group *own = &x[t * GROUPS + g];
                vint dot = qt == INT8 ? dots[t][v] : dot_small_total(dots[t][v]);
                if (zero_code(qt)) dot = dot * (qt == BINARY ? 2 : 1) - own->excess;
                vfloat scale = load_halves((const half *)block + row + v * LANES);
                sums[t][v] = fused(scale * __builtin_convertvector(dot, vfloat), splat(own->scale),
                                   sums[t][v]);
            }
        }
        UNROLL
        for (int i = 0; i < vectors * tokens; i++)
            add_to(totals + i % tokens * stride + row + i / tokens * LANES,
                   sums[i % tokens][i / tokens]);
    }
}
