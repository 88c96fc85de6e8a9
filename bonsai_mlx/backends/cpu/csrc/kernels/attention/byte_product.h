// The product of a few rows of bytes with a page's keys or values, in exact 32-bit sums.
//
// Layout  The page's codes are [word][column][4 signed bytes], so a lane takes a column, and a
//         row's word goes to every lane. A row is a query, which is signed, or weights, unsigned.
// Method  A tier without a dot product of bytes multiplies 16-bit numbers, since AVX2's product of
//         bytes saturates. It takes a word in two parts: the even bytes, then the odd ones.
#pragma once

// A block of sums stays in registers. Fewer rows leave room for more vectors of columns.
enum { MAX_ROWS = 6 };

INLINE int block_vectors(int rows) {
    return rows > 2 ? REGISTERS / 8 : 4;
}

typedef struct {
    _Alignas(64) int32_t words[PARTS][MAX_HEAD / 4];
    int32_t excess; // What each dot product gains from CODE_OFFSET.
    float scale;
} byte_row;

typedef struct {
    const uint8_t *codes;
    size_t words, columns;
    uintptr_t next; // As many bytes are prefetched from here as are read.
} byte_matrix;

typedef int32_t dot_row[MAX_HEAD];

// Fills a row from `count` bytes, after which there is room to read a whole vector.
INLINE void fill_row(const uint8_t *bytes, size_t count, bool is_signed, byte_row *row) {
    for (size_t at = 0; at < count; at += WIDTH) {
        UNROLL
        for (int part = 0; part < PARTS; part++)
            store_bytes((uint8_t *)row->words[part] + at,
                        (vbyte)part_of(load_bytes(bytes + at), part, is_signed));
    }
    int32_t sum = 0;
    for (size_t i = 0; i < count; i++) sum += is_signed ? (int8_t)bytes[i] : bytes[i];
    row->excess = CODE_OFFSET(is_signed) * sum;
}

// As `part_of` for signed codes, but in one shift, which leaves the even bytes 256 times too large.
INLINE vint part_of_codes(vbyte codes, int part) {
    return PARTS == 2 && !part ? (vint)((vshort)codes << 8) : part_of(codes, part, true);
}

// Adds one part of every word to a block's sums.
INLINE void add_part(int rows, int vectors, int part, bool is_signed, const byte_row *x,
                     const byte_matrix *m, size_t column, bool prefetches, vint sums[][4]) {
    const size_t bytes = vectors * WIDTH / PARTS;
    const uint8_t *codes = m->codes + 4 * column;
    uintptr_t next = m->next + (4 * column + part * bytes) * m->words;
    NO_UNROLL
    for (size_t word = 0; word < m->words; word++, codes += 4 * m->columns, next += bytes) {
        if (prefetches) prefetch(next, bytes, 0, 1);
        vint columns[4];
        UNROLL
        for (int v = 0; v < vectors; v++)
            columns[v] = part_of_codes(
                load_bytes(codes + v * WIDTH) ^ (uint8_t)CODE_OFFSET(is_signed), part);
        UNROLL
        for (int r = 0; r < rows; r++) {
            UNROLL
            for (int v = 0; v < vectors; v++) {
                sums[r][v] = dot_word(sums[r][v], columns[v], x[r].words[part][word], is_signed);
                IN_REGISTER(sums[r][v]);
            }
        }
    }
}

INLINE void multiply_block(int rows, int vectors, bool is_signed, const byte_row *x,
                           const byte_matrix *m, size_t column, bool prefetches, dot_row *dots) {
    vint sums[MAX_ROWS][4] = {0};
    add_part(rows, vectors, 0, is_signed, x, m, column, prefetches, sums);
    if (PARTS == 2) {
        UNROLL
        for (int r = 0; r < rows; r++) {
            UNROLL
            for (int v = 0; v < vectors; v++) sums[r][v] >>= 8;
        }
        add_part(rows, vectors, 1, is_signed, x, m, column, prefetches, sums);
    }
    UNROLL
    for (int r = 0; r < rows; r++) {
        UNROLL
        for (int v = 0; v < vectors; v++)
            store_bytes((uint8_t *)&dots[r][column + v * LANES],
                        (vbyte)(sums[r][v] - (CODE_OFFSET(is_signed) ? x[r].excess : 0)));
    }
}

INLINE size_t multiply_rows(int rows, bool is_signed, const byte_row *x, const byte_matrix *m,
                            bool prefetches, dot_row *dots) {
    const int vectors = block_vectors(rows);
    size_t at = 0;
    for (; at + vectors * LANES <= m->columns; at += vectors * LANES)
        multiply_block(rows, vectors, is_signed, x, m, at, prefetches, dots);
    for (; at < m->columns; at += LANES)
        multiply_block(rows, 1, is_signed, x, m, at, prefetches, dots);
    return (size_t)rows;
}

// Multiplies as many rows from `first` on as suit one block, out of `count`. Returns how many.
INLINE size_t multiply_in_vectors(bool is_signed, const byte_row *x, size_t first, size_t count,
                                  const byte_matrix *m, dot_row *dots) {
    const size_t left = count - first;
    if (left >= MAX_ROWS && first)
        return multiply_rows(MAX_ROWS, is_signed, x + first, m, false, dots);
    if (left >= MAX_ROWS) return multiply_rows(MAX_ROWS, is_signed, x, m, true, dots);
    if (left >= 4) return multiply_rows(4, is_signed, x + first, m, true, dots);
    if (left >= 2) return multiply_rows(2, is_signed, x + first, m, true, dots);
    return multiply_rows(1, is_signed, x + first, m, true, dots);
}
