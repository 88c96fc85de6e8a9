// Shared lookups for ternary weights: one run of one panel times a pair of tokens.
//
// Method  As in lookup.h, but both tokens use each unpacked nibble. The integer dot products of the
//         whole run come first, and the float arithmetic follows in a loop of its own. On Zen 3 a
//         single loop is slower than taking the tokens one by one.
// Layout  The second token's tables and groups lie GROUPS after the first token's.
#pragma once

// One token's dot products for each group and vector of rows, as `shifted_dot` takes them.
typedef vshort run_dots[GROUPS][PANEL / WIDTH][2];

// Adds both tokens' dot products with one group of one vector of rows to `dots`.
INLINE void look_up_pair(const uint8_t *signs, const tables *t, vshort dots[2][2]) {
    vbyte sums[2][2][2] = {0}; // [token][digit][plane]
    UNROLL
    for (size_t table = 0; table < GROUP / 4; table++) {
        vbyte nibbles[2];
        UNROLL
        for (size_t plane = 0; plane < 2; plane++) {
            vbyte byte = load_bytes(signs + (table / 2 * 2 + plane) * PANEL);
            nibbles[plane] = table % 2 ? byte >> 4 : byte & 15;
        }
        UNROLL
        for (size_t i = 0; i < 8; i++) {
            size_t token = i / 4, digit = i / 2 % 2, plane = i % 2;
            sums[token][digit][plane] +=
                look_up(t[token * GROUPS].digits[table][digit], nibbles[plane]);
            IN_REGISTER(sums[token][digit][plane]);
        }
    }
    UNROLL
    for (int i = 0; i < 8; i++) {
        int token = i / 4, plane = i / 2 % 2, upper = i % 2;
        dots[token][upper] += join_digits(sums[token][0][plane], sums[token][1][plane], upper);
    }
}

// Scales one token's dot products, and adds their sums to its totals.
INLINE void add_scaled(const uint8_t *weights, size_t columns, run_dots dots, const group *x,
                       float *totals) {
    vfloat sums[PANEL / LANES] = {0};
    NO_UNROLL
    for (size_t b = 0; b < columns / 128; b++, dots += 4, x += 4) {
        const half *scales = (const half *)(weights + b * block_bytes(TERNARY));
        UNROLL
        for (int v = 0; v < PANEL / LANES; v++) {
            vfloat scale = load_halves(scales + v * LANES), offset = scale * -(ROUNDER / 2 + BIAS);
            UNROLL
            for (int g = 0; g < 4; g++)
                sums[v] = fused(fused(shifted_dot(2, dots[g], v), scale, offset), splat(x[g].scale),
                                sums[v]);
        }
    }
    UNROLL
    for (int v = 0; v < PANEL / LANES; v++) add_to(totals + v * LANES, sums[v]);
}

// The tokens' totals lie `stride` apart. The weights `lead` bytes further on are prefetched.
INLINE void pair_run(const uint8_t *weights, size_t lead, size_t columns, const tables *t,
                     const group *x, float *totals, size_t stride) {
    const size_t tiles = PANEL / WIDTH, group_size = PANEL * code_bytes(TERNARY) / 4;
    run_dots dots[2];
    NO_UNROLL
    for (size_t i = 0; i < columns / GROUP * tiles; i++) {
        size_t g = i / tiles, tile = i % tiles;
        prefetch((uintptr_t)weights + lead, panel_bytes(TERNARY, RUN), i, GROUPS * tiles);
        const uint8_t *codes = weights + (g / 4 + 1) * PANEL * sizeof(half) + g * group_size;
        vshort found[2][2] = {0};
        look_up_pair(codes + tile * WIDTH, t + g, found);
        UNROLL
        for (int v = 0; v < 4; v++) dots[v / 2][g][tile][v % 2] = found[v / 2][v % 2];
    }
    for (size_t token = 0; token < 2; token++)
        add_scaled(weights, columns, dots[token], x + token * GROUPS, totals + token * stride);
}
