// One run of one panel of 1-bit or ternary weights times one token, by table lookup.
//
// Method  A nibble of signs picks one of the 16 sums that the quantizer prepared for its four
//         columns. The 5-bit digits of eight such sums cannot overflow a byte, so one byte shuffle
//         and one add serve WIDTH rows. Joining the digits gives I + BIAS for each plane, where I
//         is the group's integer dot product.
//         That sum becomes the low half of a float whose last place is 1 (or 1/2, to average two
//         planes). The float is OFFSET + I, and fma(it, scale, -OFFSET * scale) is scale * I
//         exactly, with no conversion.
#pragma once

enum {
    AHEAD = 4096,                  // Bytes from a load to its prefetch. Measured on Zen 3.
    TILES = WIDTH < PANEL ? 2 : 1, // Vectors of rows that share each load of a table.
    NIBBLE_BLOCK = PANEL * (sizeof(half) + 128 / 4),
};

// Copies a run of 1-bit blocks with a byte for each nibble, which spares each token the masking.
INLINE void expand_nibbles(const uint8_t *block, size_t columns, uint8_t *to) {
    for (size_t at = 0; at < columns; at += 128, block += block_bytes(BINARY), to += NIBBLE_BLOCK) {
        prefetch((uintptr_t)block + panel_bytes(BINARY, RUN), block_bytes(BINARY), 0, 1);
        memcpy(to, block, PANEL * sizeof(half));
        for (size_t line = 0; line < 16; line++) {
            for (size_t tile = PANEL * sizeof(half); tile < PANEL * 3; tile += WIDTH) {
                vbyte signs = load_bytes(block + line * PANEL + tile);
                store_bytes(to + 2 * line * PANEL + tile, signs & 15);
                store_bytes(to + (2 * line + 1) * PANEL + tile, signs >> 4);
            }
        }
    }
}

INLINE void look_up_group(int planes, bool expanded, const uint8_t *signs, const tables *t,
                          vshort dots[TILES][2]) {
    vbyte low[TILES * 2] = {0}, high[TILES * 2] = {0};
    UNROLL
    for (int table = 0; table < GROUP / 4; table++) {
        UNROLL
        for (int i = 0; i < TILES * planes; i++) {
            int line = expanded ? table : table / 2 * planes + i / TILES;
            vbyte byte = load_bytes(signs + line * PANEL + i % TILES * WIDTH);
            vbyte nibble = expanded ? byte : table % 2 ? byte >> 4 : byte & 15;
            low[i] += look_up(t->digits[table][0], nibble);
            high[i] += look_up(t->digits[table][1], nibble);
            IN_REGISTER(low[i]);
            IN_REGISTER(high[i]);
        }
    }
    UNROLL
    for (int i = 0; i < 2 * TILES * planes; i++)
        dots[i / 2 % TILES][i % 2] += join_digits(low[i / 2], high[i / 2], i % 2);
}

INLINE void lookup_run(kind k, bool expanded, const uint8_t *weights, size_t columns,
                       const tables *t, const group *x, float *totals) {
    const int planes = k == TERNARY ? 2 : 1, passes = PANEL / WIDTH / TILES;
    const size_t block_size = expanded ? NIBBLE_BLOCK : block_bytes(k);
    const size_t group_size = block_size / 4 - PANEL / 2;
    const vshort exponent =
        (vshort){0} + (uint16_t)(k == TERNARY ? HALF_ROUNDER_HIGH : ROUNDER_HIGH);
    const float offset = ROUNDER / (float)planes + BIAS;

    for (int pass = 0; pass < passes; pass++) {
        size_t row = (size_t)pass * TILES * WIDTH;
        vfloat sums[4 * TILES] = {0};
        for (size_t b = 0; b < columns / 128; b++) {
            const uint8_t *block = weights + b * block_size;
            vfloat scales[4 * TILES], offsets[4 * TILES];
            UNROLL
            for (int v = 0; v < 4 * TILES; v++) {
                scales[v] = load_halves((const half *)block + row + v * LANES);
                offsets[v] = scales[v] * -offset;
            }
            NO_UNROLL
            for (size_t g = 0; g < 4; g++) {
                if (!expanded)
                    prefetch((uintptr_t)block + AHEAD, block_size, 4 * pass + g, 4 * passes);
                vshort dots[TILES][2] = {0};
                look_up_group(planes, expanded, block + PANEL * sizeof(half) + g * group_size + row,
                              t + 4 * b + g, dots);
                UNROLL
                for (int v = 0; v < 4 * TILES; v++) {
                    vfloat shifted = (vfloat)zip_shorts(dots[v / 4][v / 2 % 2], exponent, v % 2);
                    sums[v] = fused(fused(shifted, scales[v], offsets[v]),
                                    splat(x[4 * b + g].scale), sums[v]);
                }
            }
        }
        UNROLL
        for (int v = 0; v < 4 * TILES; v++) add_to(totals + row + v * LANES, sums[v]);
    }
}
