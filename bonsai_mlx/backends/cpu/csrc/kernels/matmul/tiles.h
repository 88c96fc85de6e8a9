// Multiplies one panel by a batch of tokens on AMX's tiles. The input is laid out as for dots.h.
//
// Method  A run of weights is unpacked once, to signed bytes. One instruction then gives a group's
//         dot products for 16 rows and up to 16 tokens, and vectors scale and add them.
// Limits  Each group has its own scale, so every product must leave its tile. That and the scaling
//         take most of the time, and overlapping the two gains only a tenth.
#pragma once

enum { TILE_TOKENS = 16, WORDS = GROUP / 4, PANEL_TILES = PANEL / LANES };

typedef struct {
    vbyte words[GROUPS][WORDS];
    vfloat scales[GROUPS];
} tile_weights;

// GCC's intrinsics do not tell the compiler which memory they touch.
#define BARRIER(address) __asm__ volatile("" ::"r"(address) : "memory")

INLINE bool suits_tiles(const batch *b) {
    return !is_dense(b->op->qtype) && b->tokens > TILE_TOKENS / 2;
}

typedef struct {
    uint8_t palette, reserved[15];
    uint16_t bytes[16];
    uint8_t rows[16];
} tile_shapes;

// Tiles are not renamed, so two sets of them take turns. A set has dots, tokens and weights.
INLINE void shape_tiles(uint8_t tokens) {
    const tile_shapes shapes = {.palette = 1,
                                .bytes = {WIDTH, GROUP, WIDTH, WIDTH, GROUP, WIDTH},
                                .rows = {tokens, tokens, WORDS, tokens, tokens, WORDS}};
    BARRIER(&shapes);
    _tile_loadconfig(&shapes);
}

#define MULTIPLY_TILES(dots, tokens, weights, x, words, to)                                        \
    do {                                                                                           \
        _tile_zero(dots);                                                                          \
        _tile_loadd(tokens, (x)->values, GROUPS * sizeof(group));                                  \
        _tile_loadd(weights, words, WIDTH);                                                        \
        _tile_dpbssd(dots, tokens, weights);                                                       \
        _tile_stored(dots, to, WIDTH);                                                             \
    } while (0)

INLINE void unpack_run(qtype qt, const uint8_t *weights, size_t columns, tile_weights *to) {
    _Alignas(64) uint8_t gathered[GATHERED_BYTES];
    if (qt <= TERNARY) gather_words(qt, weights, columns, gathered), weights = gathered;
    for (size_t g = 0; g < columns / GROUP; g++, weights += word_group_bytes(qt)) {
        for (int v = 0; v < PANEL_TILES; v++) {
            to[v].scales[g] = load_halves((const half *)weights + v * LANES);
            UNROLL
            for (int word = 0; word < WORDS; word++) {
                vbyte codes = codes_of(qt, weights + PANEL * sizeof(half) + v * WIDTH, word);
                to[v].words[g][word] = (qt == BINARY ? codes + codes : codes) - zero_code(qt);
            }
        }
    }
}

// Token t's groups start at x + t * GROUPS. Only tokens from `first` on are added to the totals.
INLINE void tile_run(const tile_weights *w, size_t groups, const group *x, size_t first,
                     size_t tokens, float *restrict totals) {
    vint dots[GROUPS][TILE_TOKENS];
    BARRIER(dots);
    UNROLL
    for (size_t g = 0; g < GROUPS && g < groups; g++) {
        if (g % 2)
            MULTIPLY_TILES(0, 1, 2, x + g, w->words[g], dots[g]);
        else
            MULTIPLY_TILES(3, 4, 5, x + g, w->words[g], dots[g]);
    }
    BARRIER(dots);
    for (size_t t = first; t < tokens; t++) {
        vfloat sum = {0};
        UNROLL
        for (size_t g = 0; g < GROUPS && g < groups; g++)
            sum = fused(w->scales[g] * __builtin_convertvector(dots[g][t], vfloat),
                        splat(x[t * GROUPS + g].scale), sum);
        add_to(totals + t * PANEL, sum);
    }
}

// All tiles have the same height, so the last one steps back over tokens that are already done.
INLINE void multiply_run(qtype qt, const batch *b, size_t height, size_t column, size_t count,
                         float totals[][PANEL]) {
    const uint8_t *weights = weights_of(b, 0, column);
    const uintptr_t next = (uintptr_t)weights + lead(qt, b, column);
    const group *x = b->input.groups + group_index(&b->input, b->first_token, column);
    tile_weights w[PANEL_TILES];
    unpack_run(qt, weights, count, w);
    for (size_t done = 0; done < b->tokens; done += height) {
        const size_t t = min_size(done, b->tokens - height);
        NO_UNROLL
        for (int v = 0; v < PANEL_TILES; v++) {
            if (!done) prefetch(next, panel_bytes(qt, RUN), v, PANEL_TILES);
            tile_run(w + v, count / GROUP, x + t * GROUPS, done - t, height, &totals[t][v * LANES]);
        }
    }
}

INLINE void multiply_in_tiles(qtype qt, const batch *b) {
    const size_t height = ceil_div(b->tokens, ceil_div(b->tokens, TILE_TOKENS));
    const size_t columns = b->op->columns, whole = columns / RUN * RUN;
    _Alignas(64) float totals[BATCH][PANEL];
    memset(totals, 0, b->tokens * sizeof *totals);
    shape_tiles((uint8_t)height);
    for (size_t at = 0; at < whole; at += RUN) multiply_run(qt, b, height, at, RUN, totals);
    if (whole < columns) multiply_run(qt, b, height, whole, columns - whole, totals);
    _tile_release();
    for (size_t t = 0; t < b->tokens; t++) write_totals(b, t, 0, totals[t]);
}

#define TILE_KERNEL(name, qt)                                                                      \
    KERNEL void name(const batch *b) {                                                             \
        multiply_in_tiles(qt, b);                                                                  \
    }
TILE_KERNEL(binary_tiles, BINARY)
TILE_KERNEL(ternary_tiles, TERNARY)
TILE_KERNEL(int4_tiles, INT4)
TILE_KERNEL(int8_tiles, INT8)

static void (*const tile_kernels[])(const batch *) = {binary_tiles, ternary_tiles, int4_tiles,
                                                      int8_tiles};
