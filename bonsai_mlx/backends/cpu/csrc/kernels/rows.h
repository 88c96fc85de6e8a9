// The ops that treat each token's row by itself.
#pragma once

// Sums in 128 accumulators, as arithmetic.py does. `count` is a multiple of 16.
INLINE float sum_of_squares(const float *x, size_t count) {
    vfloat squares[128 / LANES] = {0};
    for (size_t at = 0; at < count; at += LANES) {
        vfloat *square = &squares[at % 128 / LANES];
        *square = fused(load(x + at), load(x + at), *square);
    }
    return tree_sum(squares, 128 / LANES);
}

INLINE float mean_of(const float *x, size_t count) {
    vfloat sums[128 / LANES] = {0};
    for (size_t at = 0; at < count; at += LANES) sums[at % 128 / LANES] += load(x + at);
    return tree_sum(sums, 128 / LANES) / (float)count;
}

INLINE float inverse_rms(const float *x, float epsilon, size_t count) {
    return 1 / __builtin_sqrtf(sum_of_squares(x, count) / (float)count + epsilon);
}

INLINE void normalize(const float *x, const float *gain, float epsilon, size_t count, float *y) {
    float factor = inverse_rms(x, epsilon, count);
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

KERNEL void layer_norm(const op *o, const step *s, size_t begin, size_t end) {
    (void)s;
    const size_t count = o->columns;
    const float *gain = o->weights, *bias = o->constants;
    for (size_t token = begin; token < end; token++) {
        const float *x = (const float *)o->input + token * padded(count);
        float *y = (float *)o->output + token * padded(count);
        const float mean = mean_of(x, count);
        for (size_t at = 0; at < count; at += LANES) store(y + at, load(x + at) - mean);
        const float factor = inverse_rms(y, o->epsilon, count);
        for (size_t at = 0; at < count; at += LANES)
            store(y + at, fused(load(y + at) * factor, load(gain + at), load(bias + at)));
    }
}

KERNEL void swiglu(const op *o, const step *s, size_t begin, size_t end) {
    (void)s;
    size_t slices = ceil_div(o->columns, SLICE);
    for (size_t item = begin; item < end; item++) {
        size_t token = item / slices, first = item % slices * SLICE;
        const float *gates = (const float *)o->input + token * padded(2 * o->columns);
        float *y = (float *)o->output + token * padded(o->columns);
        for (size_t at = first; at < min_size(first + SLICE, o->columns); at += LANES)
            store(y + at, silu(load(gates + at)) * load(gates + o->columns + at));
    }
}

KERNEL void take_given(const op *o, const step *s, size_t begin, size_t end) {
    for (size_t token = begin; token < end; token++)
        memcpy((float *)o->output + token * padded(o->columns), s->given + token * o->columns,
               o->columns * sizeof(float));
}

KERNEL void select_rows(const op *o, const step *s, size_t begin, size_t end) {
    size_t stride = padded(o->columns);
    for (size_t row = begin; row < end; row++)
        memcpy((float *)o->output + row * stride,
               (const float *)o->input + (size_t)s->outputs[row] * stride, stride * sizeof(float));
}
