// What strips.h looks up: the tables for a strip of tokens, and the entry that each row picks.
//
// A group's 32 columns are cut into chunks. A chunk's table has an entry for each pattern that its
// weights can have, which holds that pattern's dot product with every token.
//
// 1-bit    Six chunks: the low five bits of each byte of signs, then the high three of each two.
// Ternary  Eight chunks of four columns, whose codes are the digits of a number in base 3.
#pragma once

enum { MAX_CHUNKS = 2 * 6, MAX_ENTRIES = 8 * 81 };

// A pass is as many groups as have tables that about fill L1. Every row goes through one pass
// before the next one's tables are made. Measured on Zen 3.
INLINE int pass_groups(qtype qt) {
    return qt == TERNARY ? 1 : 2;
}
INLINE int group_chunks(qtype qt) {
    return qt == TERNARY ? 8 : 6;
}
INLINE int chunk_width(qtype qt, int chunk) {
    return qt == TERNARY ? 4 : chunk < 4 ? 5 : 6;
}

INLINE int chunk_column(qtype qt, int chunk, int i) {
    if (qt == TERNARY) return 4 * chunk + i;
    return chunk < 4 ? 8 * chunk + i : 16 * (chunk - 4) + i / 3 * 8 + 5 + i % 3;
}

// Where a chunk's table begins, in group `g` of a pass. 1-bit tables have 32 entries, or 64.
INLINE int first_entry(qtype qt, int g, int chunk) {
    return qt == TERNARY ? 81 * chunk : 256 * g + 32 * (chunk + (chunk == 5));
}

// Lists sums[0] plus each signed sum of some of a chunk's columns, by pattern. Returns how many.
INLINE int signed_sums(qtype qt, const strip_group *x, int vector, int chunk, int first, int stop,
                       vshort sums[9]) {
    const int radix = qt == TERNARY ? 3 : 2;
    int count = 1;
    UNROLL
    for (int i = first; i < stop; i++, count *= radix) {
        const int16_t *values = x->values[chunk_column(qt, chunk, i)];
        vshort column = (vshort)load_bytes((const uint8_t *)values + vector * WIDTH);
        UNROLL
        for (int j = 0; j < count; j++) {
            sums[count + j] = sums[j];
            sums[(radix - 1) * count + j] = sums[j] + column;
            sums[j] -= column;
        }
    }
    return count;
}

// An entry is `vectors` wide. It is a sum for the chunk's low columns plus a sum for its high
// columns.
INLINE void fill_entries(qtype qt, int vectors, const strip_group *x, int g, vshort *entries) {
    const int split = qt == TERNARY ? 2 : 3;
    UNROLL
    for (int chunk = 0; chunk < group_chunks(qt); chunk++) {
        NO_UNROLL
        for (int v = 0; v < vectors; v++) {
            vshort low[9], high[9];
            low[0] = (vshort){0};
            high[0] = (vshort){0} + (uint16_t)(chunk ? 0 : BIAS);
            int lows = signed_sums(qt, x + g, v, chunk, 0, split, low);
            int highs = signed_sums(qt, x + g, v, chunk, split, chunk_width(qt, chunk), high);
            vshort *to = entries + first_entry(qt, g, chunk) * vectors + v;
            NO_UNROLL
            for (int h = 0; h < highs; h++, to += lows * vectors) {
                UNROLL
                for (int i = 0; i < lows; i++) to[i * vectors] = low[i] + high[h];
            }
        }
    }
}

// The pattern that each of WIDTH rows has in a chunk. `signs` is the group's first line.
INLINE vbyte patterns(qtype qt, int chunk, const uint8_t *signs) {
    if (qt == BINARY && chunk < 4) return load_bytes(signs + chunk * PANEL) & 31;
    signs += (qt == TERNARY ? chunk / 2 : chunk - 4) * 2 * PANEL;
    vbyte a = load_bytes(signs), b = load_bytes(signs + PANEL);
    if (qt == BINARY) return a >> 5 | ((vbyte)((vshort)b >> 2) & 0x38);
    static const uint8_t base_3[16] = {0, 1, 3, 4, 9, 10, 12, 13, 27, 28, 30, 31, 36, 37, 39, 40};
    return chunk % 2 ? look_up(base_3, a >> 4) + look_up(base_3, b >> 4)
                     : look_up(base_3, a & 15) + look_up(base_3, b & 15);
}

// The table entries that each row of a panel picks in one pass.
typedef struct {
    float scales[PANEL], offsets[PANEL];      // As in lookup.h.
    uint16_t bytes[MAX_CHUNKS / 2][PANEL][2]; // [chunk / 2][row][chunk % 2]: its entry's offset.
} picks;

// The pass begins at group `g` of the block.
INLINE void read_picks(qtype qt, int vectors, const uint8_t *block, size_t g, picks *to) {
    for (size_t row = 0; row < PANEL; row += LANES) {
        vfloat scale = load_halves((const half *)block + row);
        store(to->scales + row, scale);
        store(to->offsets + row, scale * -(ROUNDER + BIAS));
    }
    const size_t group_size = PANEL * code_bytes(qt) / 4;
    const uint8_t *first = block + PANEL * sizeof(half) + g * group_size;
    for (size_t tile = 0; tile < PANEL; tile += WIDTH) {
        UNROLL
        for (int i = 0; i < pass_groups(qt) * group_chunks(qt); i += 2) {
            const uint8_t *signs = first + i / group_chunks(qt) * group_size + tile;
            vbyte a = patterns(qt, i % group_chunks(qt), signs);
            vbyte b = patterns(qt, i % group_chunks(qt) + 1, signs);
            UNROLL
            for (int v = 0; v < 4; v++) {
                vshort pairs = (vshort)zip_bytes(zip_bytes(a, b, v / 2), (vbyte){0}, v % 2);
                store_bytes((uint8_t *)to->bytes[i / 2][tile + v * LANES],
                            (vbyte)(pairs * (uint16_t)(vectors * WIDTH)));
            }
        }
    }
}
