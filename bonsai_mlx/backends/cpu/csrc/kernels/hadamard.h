// The normalized Walsh-Hadamard transform of each block of columns.
//
// Method  Butterflies go from the nearest to the farthest. Those within a vector are a shuffle and
//         an fma by +-1. The others are taken two distances at a time, to halve loads and stores.
#pragma once

INLINE vfloat butterflies(vfloat v, int distance) {
    vfloat signs = pick((lane_numbers() & distance) != 0, splat(-1), splat(1));
    return fused(v, signs, partners(v, distance));
}

// `count` is a multiple of the block and of 16. `signs` may be NULL.
KERNEL void transform(const float *x, const float *signs, size_t block, size_t count, float *y) {
    for (size_t at = 0; at < count; at += LANES) {
        vfloat v = floored(signs ? load(x + at) * load(signs + at) : load(x + at));
        UNROLL
        for (int bit = 0; bit < 4; bit++)
            if (1 << bit < LANES && 1u << bit < block) v = butterflies(v, 1 << bit);
        store(y + at, v);
    }
    size_t d = LANES;
    for (; 2 * d < block; d *= 4) {
        for (size_t first = 0; first < count; first += 4 * d) {
            for (float *p = y + first; p < y + first + d; p += LANES) {
                vfloat a = load(p), b = load(p + d), c = load(p + 2 * d), e = load(p + 3 * d);
                store(p, (a + b) + (c + e));
                store(p + d, (a - b) + (c - e));
                store(p + 2 * d, (a + b) - (c + e));
                store(p + 3 * d, (a - b) - (c - e));
            }
        }
    }
    for (size_t first = 0; d < block && first < count; first += 2 * d) {
        for (float *p = y + first; p < y + first + d; p += LANES) {
            vfloat a = load(p), b = load(p + d);
            store(p, a + b);
            store(p + d, a - b);
        }
    }
    float scale = 1 / __builtin_sqrtf((float)block);
    for (size_t at = 0; at < count; at += LANES) store(y + at, load(y + at) * scale);
}

// An item is a slice of one token.
KERNEL void hadamard(const op *o, const step *s, size_t begin, size_t end) {
    const float *before = o->weights, *after = o->extra;
    size_t width = slice_width(o), slices = ceil_div(o->columns, width);
    for (size_t item = begin; item < end; item++) {
        size_t first = item % slices * width, count = min_size(width, o->columns - first);
        size_t at = item / slices * padded(o->columns) + first;
        float *y = (float *)o->output + at;
        transform((const float *)o->input + at, before ? before + first : NULL, o->block, count, y);
        for (size_t i = 0; after && i < count; i += LANES)
            store(y + i, load(y + i) * load(after + first + i));
    }
}
