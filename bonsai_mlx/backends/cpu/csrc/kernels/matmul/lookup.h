// Multiplies one run of a few 1-bit or ternary panels by one token, with table lookups.
//
// Method  A nibble of signs picks one of the 16 sums that the quantizer prepared for its four
//         columns. The 5-bit digits of eight such sums cannot overflow a byte, so one byte shuffle
//         and one add serve WIDTH rows. Joining the digits gives I + BIAS for each plane, where I
//         is the group's integer dot product.
//         That sum becomes the low half of a float whose last place is 1 (or 1/2, to average two
//         planes). The float is OFFSET + I, and fma(float, scale, -OFFSET * scale) is scale * I
//         exactly, with no conversion.
#pragma once

enum { MAX_TILES = 4 };

// A 1-bit block with a byte for each nibble and floats for scales, made once for several tokens.
typedef struct {
    float scales[PANEL], offsets[PANEL];
    uint8_t nibbles[128 / 4][PANEL];
} expanded_block;

INLINE void expand_block(const uint8_t *block, expanded_block *to) {
    for (size_t row = 0; row < PANEL; row += LANES) {
        vfloat scale = load_halves((const half *)block + row);
        store(to->scales + row, scale);
        store(to->offsets + row, scale * -(ROUNDER + BIAS));
    }
    UNROLL
    for (size_t line = 0; line < 16; line++) {
        for (size_t tile = 0; tile < PANEL; tile += WIDTH) {
            vbyte signs = load_bytes(block + (sizeof(half) + line) * PANEL + tile);
            store_bytes(to->nibbles[2 * line] + tile, signs & 15);
            store_bytes(to->nibbles[2 * line + 1] + tile, signs >> 4);
        }
    }
}

// A tile here is one vector of rows. Tiles share each load of a table, which on Zen 4 costs as much
// as an operation.
INLINE void look_up_group(int planes, bool expanded, int tiles, const uint8_t *const signs[],
                          const tables *t, vshort dots[][2]) {
    vbyte low[MAX_TILES] = {0}, high[MAX_TILES] = {0};
    UNROLL
    for (int table = 0; table < GROUP / 4; table++) {
        UNROLL
        for (int i = 0; i < tiles * planes; i++) {
            int line = expanded ? table : table / 2 * planes + i / tiles;
            vbyte byte = load_bytes(signs[i % tiles] + line * PANEL);
            vbyte nibble = expanded ? byte : table % 2 ? byte >> 4 : byte & 15;
            low[i] += look_up(t->digits[table][0], nibble);
            high[i] += look_up(t->digits[table][1], nibble);
            IN_REGISTER(low[i]);
            IN_REGISTER(high[i]);
        }
    }
    UNROLL
    for (int i = 0; i < 2 * tiles * planes; i++)
        dots[i / 2 % tiles][i % 2] += join_digits(low[i / 2], high[i / 2], i % 2);
}

INLINE vfloat shifted_dot(int planes, vshort dots[][2], int v) {
    uint16_t exponent = planes == 2 ? HALF_ROUNDER_HIGH : ROUNDER_HIGH;
    return (vfloat)zip_shorts(dots[v / 4][v / 2 % 2], (vshort){0} + exponent, v % 2);
}

// Multiplies a run straight from the panels, which lie `stride` bytes apart.
INLINE void lookup_run(qtype qt, int panels, const uint8_t *weights, size_t stride, size_t lead,
                       size_t columns, const tables *t, const group *x, float *totals) {
    const int planes = qt == TERNARY ? 2 : 1, vectors = panels * PANEL / WIDTH;
    const int tiles = vectors > 1 ? 2 : 1, passes = vectors / tiles;
    const size_t apart = WIDTH < PANEL ? WIDTH : stride;
    const size_t scales_apart = WIDTH < PANEL ? WIDTH * sizeof(half) : stride;
    const size_t group_size = PANEL * code_bytes(qt) / 4;

    for (int pass = 0; pass < passes; pass++) {
        size_t row = (size_t)(pass * tiles * WIDTH);
        vfloat sums[8] = {0};
        for (size_t b = 0; b < columns / 128; b++) {
            const uint8_t *block = weights + b * block_bytes(qt);
            vfloat scales[8], offsets[8];
            UNROLL
            for (int v = 0; v < 4 * tiles; v++) {
                scales[v] =
                    load_halves((const half *)(block + v / 4 * scales_apart) + row + v % 4 * LANES);
                offsets[v] = scales[v] * -(ROUNDER / (float)planes + BIAS);
            }
            NO_UNROLL
            for (size_t g = 0; g < 4; g++) {
                UNROLL
                for (int p = 0; p < panels; p++)
                    prefetch((uintptr_t)block + p * stride + lead, block_bytes(qt), 4 * pass + g,
                             4 * passes);
                const uint8_t *signs = block + PANEL * sizeof(half) + g * group_size + row;
                vshort dots[2][2] = {0};
                look_up_group(planes, false, tiles,
                              (const uint8_t *[]){signs, signs + (tiles - 1) * apart},
                              t + 4 * b + g, dots);
                UNROLL
                for (int v = 0; v < 4 * tiles; v++)
                    sums[v] = fused(fused(shifted_dot(planes, dots, v), scales[v], offsets[v]),
                                    splat(x[4 * b + g].scale), sums[v]);
            }
        }
        UNROLL
        for (int v = 0; v < 4 * tiles; v++) add_to(totals + row + v * LANES, sums[v]);
    }
}

// Multiplies a run from expanded blocks [panel][2], for `tiles` vectors of rows from `row` on.
INLINE void shared_lookup_run(int tiles, const expanded_block *blocks, size_t row, size_t columns,
                              const tables *t, const group *x, float *totals) {
    vfloat sums[4 * MAX_TILES] = {0};
    const expanded_block *first = blocks + row / PANEL * 2;
    NO_UNROLL
    for (size_t g = 0; g < columns / GROUP; g++) {
        const expanded_block *block = first + g / 4;
        const uint8_t *nibbles[MAX_TILES];
        UNROLL
        for (int i = 0; i < tiles; i++)
            nibbles[i] =
                block[i * WIDTH / PANEL * 2].nibbles[g % 4 * 8] + row % PANEL + i * WIDTH % PANEL;
        vshort dots[MAX_TILES][2] = {0};
        look_up_group(1, true, tiles, nibbles, t + g, dots);
        UNROLL
        for (int v = 0; v < 4 * tiles; v++) {
            const expanded_block *own = block + v * LANES / PANEL * 2;
            size_t at = row % PANEL + v * LANES % PANEL;
            vfloat dot =
                fused(shifted_dot(1, dots, v), load(own->scales + at), load(own->offsets + at));
            sums[v] = fused(dot, splat(x[g].scale), sums[v]);
        }
    }
    UNROLL
    for (int v = 0; v < 4 * tiles; v++) add_to(totals + row + v * LANES, sums[v]);
}
