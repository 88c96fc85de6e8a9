// How weights lie in memory: packing a matrix into panels, and reading a row back.
//
// A panel interleaves 64 rows so that each vector lane works on a row of its own. After a block's
// 64 scales come its codes:
//
// 1-bit    [16 bytes][64 places]. A byte holds the signs of eight columns of one row.
// Ternary  [16 bytes][2 planes][64 places]. A weight is the mean of two signs, one in each plane.
// Q4, Q8   [4 or 8 words][64 rows][4 bytes]
// Dense    [64 rows], with no scales; a block is one column.
#pragma once

// A row's place in its panel. Widening bytes to floats by two zips reorders the lanes, so rows are
// stored in the order that undoes this.
INLINE size_t place_of(size_t row) {
    size_t within = row % WIDTH, vector = within / LANES, lane = within % LANES;
    return row - within + lane / 4 * 16 + vector * 4 + lane % 4;
}

// Transposes 16 x 16 bytes in each 16 bytes of the vectors.
INLINE void transpose(vbyte v[16]) {
    UNROLL
    for (int round = 0; round < 4; round++) {
        vbyte zipped[16];
        UNROLL
        for (int i = 0; i < 16; i++) zipped[i] = zip_bytes(v[i / 2], v[i / 2 + 8], i % 2);
        memcpy(v, zipped, sizeof zipped);
    }
}

// Four ternary codes become their four signs in one plane (low nibble) and in the other (high).
INLINE vbyte split_planes(vbyte codes) {
    static const uint8_t pair[16] = {0x00, 0x01, 0x11, 0, 0x02, 0x03, 0x13, 0, 0x22, 0x23, 0x33};
    return look_up(pair, codes & 15) | look_up(pair, codes >> 4) << 2;
}

INLINE void pack_signs(qtype qt, const uint8_t *from, ptrdiff_t stride, size_t rows, uint8_t *to) {
    for (size_t part = 0; part < code_bytes(qt); part += 16, to += 16 * PANEL) {
        uint8_t staged[16][PANEL];
        if (rows < PANEL) memset(staged, 0, sizeof staged);
        for (size_t row = 0; row < rows; row++) {
            size_t place = place_of(row);
            memcpy(&staged[place % 16][place / 16 * 16], from + (ptrdiff_t)row * stride + part, 16);
        }
        for (size_t tile = 0; tile < PANEL; tile += WIDTH) {
            vbyte v[16];
            for (int i = 0; i < 16; i++) v[i] = load_bytes(&staged[i][tile]);
            transpose(v);
            for (int i = 0; qt == TERNARY && i < 16; i += 2) {
                vbyte first = split_planes(v[i]), second = split_planes(v[i + 1]);
                v[i] = (first & 15) | second << 4;
                v[i + 1] = first >> 4 | (second & 0xF0);
            }
            for (int i = 0; i < 16; i++) store_bytes(to + i * PANEL + tile, v[i]);
        }
    }
}

INLINE void pack_panel(qtype qt, const packing *m, size_t panel) {
    ptrdiff_t first = (ptrdiff_t)(panel * PANEL), stride = m->code_strides[0];
    ptrdiff_t rows = (ptrdiff_t)min_size(PANEL, m->rows - panel * PANEL);
    uint8_t *to = m->panels + panel * panel_bytes(qt, m->columns);
    if (rows < PANEL) memset(to, 0, panel_bytes(qt, m->columns));

    for (ptrdiff_t block = 0; block < (ptrdiff_t)(m->columns / block_columns(qt)); block++) {
        const uint8_t *from = m->codes + first * stride + block * m->code_strides[1];
        if (!is_dense(qt)) {
            size_t bytes =
                block_bytes(qt); // Prefetches the next panel's block, as a GGUF lays it out.
            prefetch((uintptr_t)m->codes + (size_t)((first + PANEL) * stride) +
                         (size_t)block * bytes,
                     bytes, 0, 1);
            const uint8_t *scales = m->scales + block * m->scale_strides[1];
            for (ptrdiff_t row = 0; row < rows; row++)
                memcpy(to + 2 * row, scales + (first + row) * m->scale_strides[0], 2);
            to += PANEL * sizeof(half);
        }
        if (qt <= TERNARY) {
            pack_signs(qt, from, stride, (size_t)rows, to);
        } else {
            size_t word = min_size(4, code_bytes(qt));
            for (ptrdiff_t row = 0; row < rows; row++)
                for (size_t at = 0; at < code_bytes(qt); at += word)
                    memcpy(to + at * PANEL + (size_t)row * word, from + row * stride + at, word);
        }
        to += PANEL * code_bytes(qt);
    }
}

KERNEL void pack(const packing *m, size_t begin, size_t end) {
    for (size_t panel = begin; panel < end; panel++) {
        switch (m->qtype) {
        case BINARY: pack_panel(BINARY, m, panel); break;
        case TERNARY: pack_panel(TERNARY, m, panel); break;
        case INT4: pack_panel(INT4, m, panel); break;
        case INT8: pack_panel(INT8, m, panel); break;
        case F32: pack_panel(F32, m, panel); break;
        default: pack_panel(F16, m, panel); break;
        }
    }
}

INLINE int integer_at(qtype qt, const uint8_t *codes, size_t row, size_t column) {
    if (qt == INT8) return (int8_t)codes[(column / 4 * PANEL + row) * 4 + column % 4];
    if (qt == INT4)
        return (codes[(column % 16 / 4 * PANEL + row) * 4 + column % 4] >> column / 16 * 4 & 15) -
               8;
    size_t last_plane = qt == TERNARY;
    const uint8_t *signs = codes + (column / 8 << last_plane) * PANEL + place_of(row);
    return (signs[0] >> column % 8 & 1) + (signs[last_plane * PANEL] >> column % 8 & 1) - 1;
}

KERNEL void embed(const op *o, const step *s, size_t begin, size_t end) {
    qtype qt = o->qtype;
    for (size_t token = begin; token < end; token++) {
        size_t id = (size_t)s->ids[token], row = id % PANEL;
        const uint8_t *block =
            (const uint8_t *)o->weights + id / PANEL * panel_bytes(qt, o->columns);
        float *y = (float *)o->output + token * padded(o->columns);
        for (size_t at = 0; at < o->columns; at += block_columns(qt), block += block_bytes(qt)) {
            float value =
                load_dense(is_dense(qt) ? qt : F16, block, row - row % LANES)[row % LANES];
            if (is_dense(qt)) y[at] = value;
            for (size_t i = 0; !is_dense(qt) && i < block_columns(qt); i++)
                y[at + i] = value * (float)integer_at(qt, block + PANEL * sizeof(half), row, i);
        }
    }
}
