// The delta rule, then its norm and gate. An item is one value head of one span.
//
// Layout  A part of a slot is each head's memory as [8 tiles][128 keys][16 values], and then the
//         window.
// Method  A memory's columns never meet, so one tile stays in L1 while all the tokens pass. One
//         sweep of it takes a token in, reads it with that token's query, and reads it with the
//         next token's key. Pending tokens write to a copy.
#pragma once

enum {
    STRANDS = 8,
    TILE_VECTORS = DELTA_TILE / LANES,
    TILE_FLOATS = DELTA_HEAD * DELTA_TILE,
    STRANDS_AT_ONCE = REGISTERS / 4 / TILE_VECTORS,
};

typedef vfloat tile_row[TILE_VECTORS];

INLINE void join_strands(tile_row strands[STRANDS], tile_row sum) {
    UNROLL
    for (int v = 0; v < TILE_VECTORS; v++) {
        vfloat even = (strands[0][v] + strands[4][v]) + (strands[2][v] + strands[6][v]);
        vfloat odd = (strands[1][v] + strands[5][v]) + (strands[3][v] + strands[7][v]);
        sum[v] = floored(even + odd);
    }
}

// Meanwhile it fetches the next tile.
INLINE void recall(const float *tile, const float *key, tile_row recalled) {
    tile_row strands[STRANDS] = {0};
    NO_UNROLL
    for (int first = 0; first < DELTA_HEAD; first += STRANDS) {
        UNROLL
        for (int s = 0; s < STRANDS; s++) {
            const float *row = tile + (first + s) * DELTA_TILE;
            prefetch((uintptr_t)row + TILE_FLOATS * sizeof(float), 64, 0, 1);
            UNROLL
            for (int v = 0; v < TILE_VECTORS; v++)
                strands[s][v] = fused(splat(key[first + s]), load(row + v * LANES), strands[s][v]);
        }
    }
    join_strands(strands, recalled);
}

// Writes from * kept + key x change, and returns what the query and the next key recall of that.
INLINE void remember(const float *from, float *to, float kept, const tile_row change,
                     const float *key, const float *query, const float *next_key, tile_row reading,
                     tile_row recalled) {
    tile_row by_query[STRANDS], by_key[STRANDS];
    UNROLL
    for (int base = 0; base < STRANDS; base += STRANDS_AT_ONCE) {
        tile_row a[STRANDS_AT_ONCE] = {0}, b[STRANDS_AT_ONCE] = {0};
        NO_UNROLL
        for (size_t first = (size_t)base; first < DELTA_HEAD; first += STRANDS) {
            UNROLL
            for (size_t i = 0; i < STRANDS_AT_ONCE * TILE_VECTORS; i++) {
                size_t s = i / TILE_VECTORS, v = i % TILE_VECTORS, row = first + s;
                size_t at = row * DELTA_TILE + v * LANES;
                vfloat m = floored(fused(splat(key[row]), change[v], load(from + at) * kept));
                a[s][v] = fused(splat(query[row]), m, a[s][v]);
                b[s][v] = fused(splat(next_key[row]), m, b[s][v]);
                store(to + at, m);
            }
        }
        UNROLL
        for (int i = 0; i < STRANDS_AT_ONCE * TILE_VECTORS; i++) {
            int s = i / TILE_VECTORS, v = i % TILE_VECTORS;
            by_query[base + s][v] = a[s][v], by_key[base + s][v] = b[s][v];
        }
    }
    join_strands(by_query, reading);
    join_strands(by_key, recalled);
}

KERNEL void recur_tile(const op *o, const span *n, size_t head, size_t column, float *stored,
                       float *y) {
    _Alignas(64) float unsure[TILE_FLOATS];
    size_t key_head = o->cyclic ? head % o->kv_heads : head / (o->heads / o->kv_heads);
    size_t stride = padded(window_width(o)), rows = (size_t)(n->replayed + n->count);
    size_t query = key_head * DELTA_HEAD, key = query + o->kv_heads * DELTA_HEAD;
    size_t value = (2 * o->kv_heads + head) * DELTA_HEAD + column, gate = channels(o) + head;
    const float *x = (const float *)o->input + (size_t)n->first_row * stride, *from = stored;

    tile_row recalled, change, reading;
    recall(stored, x + key, recalled);
    for (size_t row = 0; row < rows; row++, x += stride) {
        float kept = x[gate], written = x[gate + o->heads];
        UNROLL
        for (int v = 0; v < TILE_VECTORS; v++)
            change[v] =
                floored(written * fused(splat(-kept), recalled[v], load(x + value + v * LANES)));
        float *to = row + (size_t)n->pending < rows ? stored : unsure;
        const float *next = row + 1 < rows ? x + stride : x;
        prefetch((uintptr_t)(next + query), DELTA_HEAD * sizeof(float), 0, 1);
        prefetch((uintptr_t)(next + key) + stride * sizeof(float), DELTA_HEAD * sizeof(float), 0,
                 1);
        remember(from, to, kept, change, x + key, x + query, next + key, reading, recalled);
        from = to;
        if (row < (size_t)n->replayed) continue;
        memcpy(y + column, reading, sizeof reading);
        y += padded(o->heads * DELTA_HEAD);
    }
}

KERNEL void recur(const op *o, const step *s, size_t begin, size_t end) {
    const size_t stride = padded(o->heads * DELTA_HEAD), z_stride = padded(qkvz_width(o));
    for (size_t item = begin; item < end; item++) {
        const span *n = &s->spans[item / o->heads];
        size_t head = item % o->heads, first = (size_t)n->first;
        float *memory = memories_of(o, s, item / o->heads) + head * DELTA_HEAD * DELTA_HEAD;
        float *y = (float *)o->output + first * stride + head * DELTA_HEAD;
        if (n->fresh) memset(memory, 0, DELTA_HEAD * DELTA_HEAD * sizeof(float));
        for (size_t column = 0; column < DELTA_HEAD; column += DELTA_TILE)
            recur_tile(o, n, head, column, memory + column * DELTA_HEAD, y);

        const float *z =
            (const float *)o->extra + first * z_stride + channels(o) + head * DELTA_HEAD;
        for (int32_t t = 0; t < n->count; t++, y += stride, z += z_stride) {
            normalize(y, o->weights, o->epsilon, DELTA_HEAD, y);
            for (size_t i = 0; i < DELTA_HEAD; i += LANES)
                store(y + i, silu(load(z + i)) * load(y + i));
        }
    }
}
