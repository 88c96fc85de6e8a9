// One run of columns of one panel, times a few tokens. Each function adds its run's sum to
// `totals`.
//
// For packed weights that sum is a chain over groups: sum = fma(weight scale * I, group scale,
// sum), where I is the group's integer dot product. I is exact, so each kernel finds it its own
// way.
#pragma once

enum { SWEEP = 4 * PANEL }; // Rows that take their turn at a run while its inputs are in L1.

typedef struct {
    const uint8_t *weights;
    const void *x; // The first token's groups, or its floats for a dense matrix.
    size_t stride; // From one token's groups or floats to the next one's.
    size_t columns;
    float (*totals)[SWEEP];
    size_t row; // Where the panel starts in `totals`.
} run;

INLINE void add_to(float *total, vfloat sum) {
    store(total, load(total) + sum);
}

// Asks for the share of a later block that matches `part` of `parts` of this one.
INLINE void prefetch(const uint8_t *block, size_t bytes, size_t part, size_t parts) {
    enum { AHEAD = 4096, LINE = 64 };
    size_t lines = ceil_div(bytes / LINE, parts);
    UNROLL
    for (size_t i = 0; i < lines; i++)
        __builtin_prefetch((const void *)((uintptr_t)block + AHEAD + (part * lines + i) * LINE));
}

// Returns I + 4096 for WIDTH rows of one sign plane. A nibble of signs picks one of 16 prepared
// sums. The digits of eight such sums cannot overflow a byte, so WIDTH rows add in one instruction.
INLINE void sum_plane(int tokens, const uint8_t *signs, size_t step, const group *x, size_t stride,
                      vshort sums[][2]) {
    vbyte low[2] = {0}, high[2] = {0};
    UNROLL
    for (int table = 0; table < GROUP / 4; table++) {
        vbyte byte = load_bytes(signs + table / 2 * step),
              nibble = table % 2 ? byte >> 4 : byte & 15;
        UNROLL
        for (int t = 0; t < tokens; t++) {
            low[t] += look_up(x[t * stride].tables[table][0], nibble);
            high[t] += look_up(x[t * stride].tables[table][1], nibble);
            IN_REGISTERS(low[t], high[t]);
        }
    }
    UNROLL
    for (int t = 0; t < tokens; t++) {
        sums[t][0] += join_digits(low[t], high[t], 0);
        sums[t][1] += join_digits(low[t], high[t], 1);
    }
}

// 1-bit and ternary weights, by table lookup.
//
// The 16-bit sum becomes the low half of a float whose last place is 1 (or 1/2, to average two
// planes). That float is OFFSET + I, and fma(it, scale, -OFFSET * scale) is scale * I exactly.
INLINE void lookup_run(kind k, int tokens, const run *r) {
    const size_t planes = k == TERNARY ? 2 : 1;
    const vshort exponent = (vshort){0} + (uint16_t)(k == TERNARY ? 0x4AC0 : 0x4B40);
    const float offset = ROUNDER / (float)planes + 4096;

    for (size_t tile = 0; tile < PANEL; tile += WIDTH) {
        const uint8_t *block = r->weights;
        const group *x = r->x;
        vfloat sums[2][4] = {0};
        for (size_t column = 0; column < r->columns; column += 128, block += block_bytes(k)) {
            vfloat scales[4], offsets[4];
            UNROLL
            for (int v = 0; v < 4; v++) {
                scales[v] = load_halves((const half *)block + tile + v * LANES);
                offsets[v] = scales[v] * -offset;
            }
            const uint8_t *signs = block + PANEL * sizeof(half) + tile;
            for (size_t g = 0; g < 4; g++, x++, signs += 4 * planes * PANEL) {
                if (tokens == 1)
                    prefetch(block, block_bytes(k), tile / WIDTH * 4 + g, PANEL / WIDTH * 4);
                vshort dots[2][2] = {0};
                UNROLL
                for (size_t plane = 0; plane < planes; plane++)
                    sum_plane(tokens, signs + plane * PANEL, planes * PANEL, x, r->stride, dots);
                UNROLL
                for (int t = 0; t < tokens; t++) {
                    UNROLL
                    for (int v = 0; v < 4; v++) {
                        vfloat shifted = (vfloat)zip_shorts(dots[t][v / 2], exponent, v % 2);
                        sums[t][v] = fused(fused(shifted, scales[v], offsets[v]),
                                           splat(x[t * r->stride].scale), sums[t][v]);
                    }
                }
            }
        }
        UNROLL
        for (int i = 0; i < 4 * tokens; i++)
            add_to(&r->totals[i / 4][r->row + tile + i % 4 * LANES], sums[i / 4][i % 4]);
    }
}

// Q4_0 and Q8_0, by dot products of four bytes.
INLINE void bytes_run(kind k, int tokens, const run *r) {
    for (size_t row = 0; row < PANEL; row += LANES) {
        const uint8_t *block = r->weights;
        const group *x = r->x;
        vfloat sums[4] = {0};
        for (size_t column = 0; column < r->columns;
             column += GROUP, block += block_bytes(k), x++) {
            if (tokens == 1)
                prefetch(block + 8 * block_bytes(k), block_bytes(k), row / LANES, PANEL / LANES);
            const uint8_t *codes = block + PANEL * sizeof(half) + 4 * row;
            vint dots[4] = {0};
            UNROLL
            for (int word = 0; word < GROUP / 4; word++) {
                vbyte w = load_bytes(codes + (k == INT4 ? word % 4 : word) * 4 * PANEL);
                UNROLL
                for (int t = 0; t < tokens; t++) {
                    const int8_t *values = x[t * r->stride].values + 4 * word;
                    dots[t] = k == INT8 ? dot_signed(dots[t], w, values)
                                        : dot_small(dots[t], word < 4 ? w & 15 : w >> 4, values);
                    IN_REGISTERS(dots[t], w);
                }
            }
            vfloat scale = load_halves((const half *)block + row);
            UNROLL
            for (int t = 0; t < tokens; t++) {
                const group *g = &x[t * r->stride];
                vint dot = k == INT8 ? dots[t] : dot_small_total(dots[t]) - 8 * g->sum;
                sums[t] =
                    fused(scale * __builtin_convertvector(dot, vfloat), splat(g->scale), sums[t]);
            }
        }
        UNROLL
        for (int t = 0; t < tokens; t++) add_to(&r->totals[t][r->row + row], sums[t]);
    }
}

INLINE void dense_run(kind k, int tokens, const run *r) {
    for (size_t row = 0; row < PANEL; row += chain_vectors(tokens) * LANES)
        chains(tokens, chain_vectors(tokens), r->columns, r->x, r->stride, k,
               r->weights + row * code_bytes(k), PANEL, &r->totals[0][r->row + row], SWEEP, true);
}
