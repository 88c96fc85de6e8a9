// A DeltaNet's delta rule, followed by its norm and gate. An item is one value head of one span.
//
// Layout  A layer's part of a slot has each head's state as [8 tiles][128 keys][16 values], and
//         then the window of recent inputs.
// Method  The columns of a state are independent, so one tile stays in L1 while all the tokens
//         pass. A single sweep of the tile applies a token's update, and reads the result out with
//         both that token's query and the next token's key. Pending tokens update a copy.
#pragma once

enum {
    STRANDS = 8,
    TILE_VECTORS = DELTA_TILE / LANES,
    TILE_FLOATS = DELTA_HEAD * DELTA_TILE,
    STRANDS_AT_ONCE = REGISTERS / 4 / TILE_VECTORS,
};

typedef vfloat tile_row[TILE_VECTORS];

// Adds up the strands in the order of `readout` in arithmetic.py.
INLINE void join_strands(tile_row strands[STRANDS], tile_row sum) {
    UNROLL
    for (int v = 0; v < TILE_VECTORS; v++) {
        vfloat even = (strands[0][v] + strands[4][v]) + (strands[2][v] + strands[6][v]);
        vfloat odd = (strands[1][v] + strands[5][v]) + (strands[3][v] + strands[7][v]);
        sum[v] = floored(even + odd);
    }
}

// Computes key @ tile, and prefetches the next tile.
INLINE void readout(const float *tile, const float *key, tile_row key_readout) {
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
    join_strands(strands, key_readout);
}

// Writes from * decay + outer(key, delta), and reads that out with the query and the next key.
INLINE void delta_update(const float *from, float *to, float decay, const tile_row delta,
                         const float *key, const float *query, const float *next_key,
                         tile_row query_readout, tile_row key_readout) {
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
                vfloat m = floored(fused(splat(key[row]), delta[v], load(from + at) * decay));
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
    join_strands(by_query, query_readout);
    join_strands(by_key, key_readout);
}

KERNEL void delta_rule_tile(const op *o, const span *n, size_t head, size_t column, float *stored,
                            float *y) {
    _Alignas(64) float pending_copy[TILE_FLOATS];
    size_t key_head = o->cyclic ? head % o->kv_heads : head / (o->heads / o->kv_heads);
    size_t stride = padded(window_width(o)), rows = (size_t)(n->replayed + n->count);
    size_t query = key_head * DELTA_HEAD, key = query + o->kv_heads * DELTA_HEAD;
    size_t value = (2 * o->kv_heads + head) * DELTA_HEAD + column, gate = channels(o) + head;
    const float *x = (const float *)o->input + (size_t)n->first_row * stride, *from = stored;

    tile_row key_readout, delta, query_readout;
    readout(stored, x + key, key_readout);
    for (size_t row = 0; row < rows; row++, x += stride) {
        float decay = x[gate], beta = x[gate + o->heads];
        UNROLL
        for (int v = 0; v < TILE_VECTORS; v++)
            delta[v] =
                floored(beta * fused(splat(-decay), key_readout[v], load(x + value + v * LANES)));
        float *to = row + (size_t)n->pending < rows ? stored : pending_copy;
        const float *next = row + 1 < rows ? x + stride : x;
        prefetch((uintptr_t)(next + query), DELTA_HEAD * sizeof(float), 0, 1);
        prefetch((uintptr_t)(next + key) + stride * sizeof(float), DELTA_HEAD * sizeof(float), 0,
                 1);
        delta_update(from, to, decay, delta, x + key, x + query, next + key, query_readout,
                     key_readout);
        from = to;
        if (row < (size_t)n->replayed) continue;
        memcpy(y + column, query_readout, sizeof query_readout);
        y += padded(o->heads * DELTA_HEAD);
    }
}

KERNEL void delta_rule(const op *o, const step *s, size_t begin, size_t end) {
    const size_t stride = padded(o->heads * DELTA_HEAD), z_stride = padded(qkvz_width(o));
    for (size_t item = begin; item < end; item++) {
        const span *n = &s->spans[item / o->heads];
        size_t head = item % o->heads, first = (size_t)n->first;
        float *state = layer_state(o, s, item / o->heads) + head * DELTA_HEAD * DELTA_HEAD;
        float *y = (float *)o->output + first * stride + head * DELTA_HEAD;
        if (n->fresh) memset(state, 0, DELTA_HEAD * DELTA_HEAD * sizeof(float));
        for (size_t column = 0; column < DELTA_HEAD; column += DELTA_TILE)
            delta_rule_tile(o, n, head, column, state + column * DELTA_HEAD, y);

        const float *z =
            (const float *)o->extra + first * z_stride + channels(o) + head * DELTA_HEAD;
        for (int32_t t = 0; t < n->count; t++, y += stride, z += z_stride) {
            normalize(y, o->weights, o->epsilon, DELTA_HEAD, y);
            for (size_t i = 0; i < DELTA_HEAD; i += LANES)
                store(y + i, silu(load(z + i)) * load(y + i));
        }
    }
}
