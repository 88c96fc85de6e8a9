// The ops that treat each token's row by itself.
#pragma once

// RMSNorm, with the squares summed in 128 accumulators. `count` is a multiple of 16.
INLINE void normalize(const float *x, const float *gain, float epsilon, size_t count, float *y) {
    vfloat squares[128 / LANES] = {0};
    for (size_t at = 0; at < count; at += LANES) {
        vfloat *square = &squares[at % 128 / LANES];
        *square = fused(load(x + at), load(x + at), *square);
    }
    float factor = 1 / __builtin_sqrtf(tree_sum(squares, 128 / LANES) / (float)count + epsilon);
    for (size_t at = 0; at < count; at += LANES)
        store(y + at, load(x + at) * factor * load(gain + at));
}

KERNEL void norm(const op *o, const step *s, size_t begin, size_t end) {
    (void)s;
    size_t stride = padded(o->columns);
    for (size_t token = begin; token < end; token++)
        normalize((const float *)o->input + token * stride, o->weights, o->epsilon, o->columns,
                  (float *)o->output + token * stride);
}

INLINE void quantize_group(const float *x, group *g) {
    int32_t bits[GROUP], peak_bits = 0, sum = 0;
    memcpy(bits, x, sizeof bits);
    for (int i = 0; i < GROUP; i++) { // A float's bits order like its magnitude.
        int32_t magnitude = bits[i] & INT32_MAX;
        peak_bits = magnitude > peak_bits ? magnitude : peak_bits;
    }
    float peak;
    memcpy(&peak, &peak_bits, sizeof peak);
    bool vanishing = peak < 0x1p-60f;
    float factor = vanishing ? 0 : 127 / peak;
    for (int i = 0; i < GROUP; i += LANES) {
        vfloat rounded = load(x + i) * factor + ROUNDER;
        memcpy(bits + i, &rounded, sizeof rounded);
    }
    for (int i = 0; i < GROUP; i++) g->values[i] = (int8_t)bits[i];
    for (int i = 0; i < GROUP; i++) sum += g->values[i];
    g->scale = vanishing ? 0 : peak / 127;
    g->sum = sum;
}

INLINE void build_tables(group *g) {
    typedef int16_t entries __attribute__((vector_size(32)));
    typedef uint8_t digits __attribute__((vector_size(16)));
    const entries nibble = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    for (int table = 0; table < GROUP / 4; table++) {
        entries sums = (entries){0} + 512;
        UNROLL
        for (int bit = 0; bit < 4; bit++)
            sums += ((nibble >> bit & 1) * 2 - 1) * (int16_t)g->values[4 * table + bit];
        digits low = __builtin_convertvector(sums & 31, digits);
        digits high = __builtin_convertvector(sums >> 5, digits);
        memcpy(g->tables[table][0], &low, sizeof low);
        memcpy(g->tables[table][1], &high, sizeof high);
    }
}

KERNEL void quantize(const op *o, const step *s, size_t begin, size_t end) {
    (void)s;
    size_t slices = ceil_div(o->columns, SLICE);
    for (size_t item = begin; item < end; item++) {
        size_t token = item / slices, first = item % slices * SLICE;
        const float *x = (const float *)o->input + token * padded(o->columns);
        for (size_t at = first; at < min_size(first + SLICE, o->columns); at += GROUP) {
            group *g = (group *)o->output + (token * o->columns + at) / GROUP;
            quantize_group(x + at, g);
            if (o->kind <= TERNARY) build_tables(g);
        }
    }
}

KERNEL void swiglu(const op *o, const step *s, size_t begin, size_t end) {
    (void)s;
    size_t slices = ceil_div(o->columns, SLICE);
    for (size_t item = begin; item < end; item++) {
        size_t token = item / slices, first = item % slices * SLICE;
        const float *gates = (const float *)o->input + token * padded(2 * o->columns);
        float *y = (float *)o->output + token * padded(o->columns);
        for (size_t at = first; at < min_size(first + SLICE, o->columns); at += LANES) {
            vfloat gate = load(gates + at), e = exponential((vfloat)((vint)gate | INT32_MIN));
            store(y + at,
                  pick(gate >= 0, gate, gate * e) / (1 + e) * load(gates + o->columns + at));
        }
    }
}

KERNEL void select_rows(const op *o, const step *s, size_t begin, size_t end) {
    size_t stride = padded(o->columns);
    for (size_t row = begin; row < end; row++)
        memcpy((float *)o->output + row * stride,
               (const float *)o->input + (size_t)s->outputs[row] * stride, stride * sizeof(float));
}
