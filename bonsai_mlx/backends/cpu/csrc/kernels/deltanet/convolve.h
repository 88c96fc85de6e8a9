// What a DeltaNet does to its inputs before the delta rule: the convolution, and the gates.
//
// Threads An item is one head of one span, or that span's gates. No other item touches its
//         columns of the slot's window.
#pragma once

enum { HISTORY = TAPS - 1 };

INLINE float *layer_state(const op *o, const step *s, size_t span_index) {
    return s->slots[span_index] + o->layer * part_floats(o);
}

// Some columns of a span's inputs: three rows of history, the replayed rows, and then its own.
typedef struct {
    float *window;
    const float *own;
    size_t window_stride, own_stride, stored, rows;
} inputs;

INLINE const float *row_of(const inputs *in, size_t row) {
    return row < in->stored ? in->window + row * in->window_stride
                            : in->own + (row - in->stored) * in->own_stride;
}

INLINE vfloat softplus(vfloat x) {
    vfloat e = exponential(-magnitude(x)), z = e / (e + 2), series = splat(2.0f / 15);
    UNROLL
    for (int odd = 13; odd > 0; odd -= 2) series = fused(series, z * z, splat(2.0f / (float)odd));
    return fused(series, z, maximum(splat(0), x));
}

// Convolves one head and applies SiLU, then scales the result to `length` unless that is 0.
INLINE void convolve_head(const op *o, const inputs *in, size_t column, float length, float *y) {
    const float *taps = (const float *)o->weights + column;
    for (size_t row = HISTORY; row < in->rows; row++, y += padded(window_width(o))) {
        const float *x[TAPS];
        for (size_t tap = 0; tap < TAPS; tap++) x[tap] = row_of(in, row - HISTORY + tap);
        for (size_t i = 0; i < DELTA_HEAD; i += LANES) {
            vfloat sum = {0};
            UNROLL
            for (size_t tap = 0; tap < TAPS; tap++)
                sum = fused(floored(load(x[tap] + i)), floored(load(taps + tap * channels(o) + i)),
                            sum);
            store(y + i, floored(silu(sum)));
        }
        if (!length) continue;
        float factor = length / __builtin_sqrtf(sum_of_squares(y, DELTA_HEAD) + 1e-6f);
        for (size_t i = 0; i < DELTA_HEAD; i += LANES) store(y + i, floored(load(y + i) * factor));
    }
}

INLINE vfloat load_some(const float *from, size_t count) {
    vfloat v = {0};
    memcpy(&v, from, count * sizeof(float));
    return v;
}

// Writes every head's decay, and then every head's beta, for each row.
INLINE void compute_gates(const op *o, const inputs *in, float *y) {
    const float *rates = o->constants, *biases = rates + o->heads;
    for (size_t row = HISTORY; row < in->rows; row++, y += padded(window_width(o))) {
        const float *alpha = row_of(in, row), *beta_logits = alpha + o->heads;
        for (size_t h = 0; h < o->heads; h += LANES) {
            size_t n = min_size(LANES, o->heads - h);
            vfloat time = softplus(load_some(alpha + h, n) + load_some(biases + h, n));
            vfloat decay = floored(exponential(load_some(rates + h, n) * time));
            vfloat beta = times_sigmoid(splat(1), load_some(beta_logits + h, n));
            memcpy(y + h, &decay, n * sizeof(float));
            memcpy(y + o->heads + h, &beta, n * sizeof(float));
        }
    }
}

KERNEL void convolve(const op *o, const step *s, size_t begin, size_t end) {
    const size_t heads = channels(o) / DELTA_HEAD;
    for (size_t item = begin; item < end; item++) {
        const span *n = &s->spans[item / (heads + 1)];
        size_t head = item % (heads + 1), column = head * DELTA_HEAD;
        bool gates = head == heads;
        size_t bytes = (gates ? 2 * o->heads : DELTA_HEAD) * sizeof(float);
        inputs in = {
            layer_state(o, s, item / (heads + 1)) + o->heads * DELTA_HEAD * DELTA_HEAD + column,
            gates ? o->extra : (const float *)o->input + column,
            .window_stride = window_width(o),
            .own_stride = padded(gates ? 2 * o->heads : qkvz_width(o)),
            .stored = HISTORY + (size_t)n->replayed,
            .rows = HISTORY + (size_t)(n->replayed + n->count),
        };
        in.own += (size_t)n->first * in.own_stride;
        for (size_t row = 0; n->fresh && row < HISTORY; row++)
            memset(in.window + row * in.window_stride, 0, bytes);

        float *y = (float *)o->output + (size_t)n->first_row * padded(window_width(o)) + column;
        const float query_length = 0.08838834764831845f; // 1 / sqrt(128)
        bool is_query = head < o->kv_heads, is_value = head >= 2 * o->kv_heads;
        if (gates)
            compute_gates(o, &in, y);
        else
            convolve_head(o, &in, column, is_query ? query_length : is_value ? 0 : 1, y);

        for (size_t row = 0, kept = HISTORY + (size_t)n->pending; row < kept; row++)
            memmove(in.window + row * in.window_stride, row_of(&in, in.rows - kept + row), bytes);
    }
}
