// One run of one panel times a few tokens, by dot products of four bytes: for Q8_0, for Q4_0, and
// for ternary weights that have been expanded to Q8_0's layout with codes 0, 1 and 2.
#pragma once

INLINE void expand_ternary(const uint8_t *block, size_t columns, uint8_t *to) {
    for (size_t g = 0; g < columns / GROUP; g++, to += block_bytes(INT8)) {
        const uint8_t *from = block + g / 4 * block_bytes(TERNARY);
        const uint8_t *signs = from + PANEL * (sizeof(half) + g % 4 * 8);
        prefetch((uintptr_t)from + panel_bytes(TERNARY, RUN), block_bytes(TERNARY), g % 4, 4);
        memcpy(to, from, PANEL * sizeof(half));
        for (size_t tile = 0; tile < PANEL; tile += WIDTH) {
            UNROLL
            for (int odd = 0; odd < 2; odd++) {
                vbyte codes[4]; // Adding the planes gives two-bit codes for every other column.
                UNROLL
                for (int i = 0; i < 4; i++) {
                    vshort a = (vshort)load_bytes(signs + 2 * i * PANEL + tile);
                    vshort b = (vshort)load_bytes(signs + (2 * i + 1) * PANEL + tile);
                    codes[i] = (vbyte)((a >> odd & 0x5555) + (b >> odd & 0x5555));
                }
                UNROLL
                for (int v = 0; v < 4; v++) {
                    vshort rows = zip_shorts((vshort)zip_bytes(codes[0], codes[1], v / 2),
                                             (vshort)zip_bytes(codes[2], codes[3], v / 2), v % 2);
                    uint8_t *words = to + PANEL * sizeof(half) + 4 * tile + v * WIDTH;
                    UNROLL
                    for (int i = 0; i < 8; i += 2)
                        store_bytes(words + (i + odd) * 4 * PANEL, (vbyte)(rows >> i & 0x0303));
                }
            }
        }
    }
}

// Token t's groups start at x + t * GROUPS, and its totals at totals + t * stride.
INLINE void dot_run(kind k, int tokens, const uint8_t *weights, size_t columns, const group *x,
                    float *totals, size_t stride) {
    // A lone token takes the whole panel in one pass, so that memory is read in order.
    const int vectors = tokens == 1 ? PANEL / LANES : chain_vectors(tokens);
    const int zero = k == INT4 ? 8 : k == TERNARY;
    const size_t block_size = block_bytes(k == INT4 ? INT4 : INT8), pass = vectors * LANES;
    for (size_t row = 0; row < PANEL; row += pass) {
        vfloat sums[4][PANEL / LANES] = {0};
        NO_UNROLL
        for (size_t g = 0; g < columns / GROUP; g++) {
            const uint8_t *block = weights + g * block_size;
            const uint8_t *codes = block + PANEL * sizeof(half) + 4 * row;
            if (k != TERNARY)
                prefetch((uintptr_t)block + (tokens == 1 ? AHEAD : panel_bytes(k, RUN)), block_size,
                         row / pass, PANEL / pass);
            vint dots[4][PANEL / LANES] = {0};
            UNROLL
            for (int word = 0; word < GROUP / 4; word++) {
                UNROLL
                for (int v = 0; v < vectors; v++) {
                    vbyte w =
                        load_bytes(codes + (k == INT4 ? word % 4 : word) * 4 * PANEL + v * WIDTH);
                    if (k == INT4) w = word < 4 ? w & 15 : w >> 4;
                    UNROLL
                    for (int t = 0; t < tokens; t++) {
                        const int8_t *values = x[t * GROUPS + g].values + 4 * word;
                        dots[t][v] = k == INT8 ? dot_signed(dots[t][v], w, values)
                                               : dot_small(dots[t][v], w, values);
                        IN_REGISTER(dots[t][v]);
                        IN_REGISTER(w);
                    }
                }
            }
            UNROLL
            for (int i = 0; i < vectors * tokens; i++) {
                int v = i / tokens, t = i % tokens;
                const group *own = &x[t * GROUPS + g];
                vint dot = k == INT8 ? dots[t][v] : dot_small_total(dots[t][v]) - zero * own->sum;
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
