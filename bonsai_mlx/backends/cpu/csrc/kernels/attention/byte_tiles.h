// byte_product.h's product on AMX's tiles, whose layout the page's codes already have.
//
// Method  Tiles 0 to 3 sum 64 columns for 16 rows, which are in tile 4. The codes take turns in
//         tiles 5 and 6. Rows past the last are multiplied too, and their sums are ignored.
// Limits  Untuned: this has run only on the tests' model of the instructions.
#pragma once

enum { TILE_ROWS = 16 };
_Static_assert(MAX_QUERIES % TILE_ROWS == 0, "the last tile of rows must lie within its array");

INLINE bool rows_suit_tiles(size_t rows, size_t head_dim) {
    return rows >= TILE_ROWS / 2 && head_dim % WIDTH == 0;
}

INLINE void shape_whole_tiles(void) {
    tile_shapes shapes = {.palette = 1};
    for (int t = 0; t < 7; t++) shapes.bytes[t] = WIDTH, shapes.rows[t] = TILE_ROWS;
    BARRIER(&shapes);
    _tile_loadconfig(&shapes);
}

// Tile numbers must be literals.
#define ADD_TO_TILE(sums, spare)                                                                   \
    do {                                                                                           \
        _tile_loadd(spare, codes + sums * WIDTH, 4 * m->columns);                                  \
        if (is_signed)                                                                             \
            _tile_dpbssd(sums, 4, spare);                                                          \
        else                                                                                       \
            _tile_dpbusd(sums, 4, spare);                                                          \
    } while (0)

INLINE size_t multiply_in_whole_tiles(bool is_signed, const byte_row *x, size_t first, size_t count,
                                      const byte_matrix *m, dot_row *dots) {
    prefetch(m->next, 4 * m->words * m->columns, first / TILE_ROWS, ceil_div(count, TILE_ROWS));
    BARRIER(dots);
    for (size_t column = 0; column < m->columns; column += 4 * LANES) {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
        for (size_t word = 0; word < m->words; word += TILE_ROWS) {
            const uint8_t *codes = m->codes + 4 * (word * m->columns + column);
            _tile_loadd(4, x[first].words[0] + word, sizeof *x);
            ADD_TO_TILE(0, 5);
            ADD_TO_TILE(1, 6);
            ADD_TO_TILE(2, 5);
            ADD_TO_TILE(3, 6);
        }
        _tile_stored(0, *dots + column, sizeof *dots);
        _tile_stored(1, *dots + column + LANES, sizeof *dots);
        _tile_stored(2, *dots + column + 2 * LANES, sizeof *dots);
        _tile_stored(3, *dots + column + 3 * LANES, sizeof *dots);
    }
    BARRIER(dots);
    return min_size(TILE_ROWS, count - first);
}
