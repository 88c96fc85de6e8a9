// The matrix product: output = input @ weights.T + extra, for a range of panels and every token.
//
// One token streams the weights from memory in the order in which they lie. With more, a few
// panels stay in L2 while the tokens pass, and a run's inputs stay in L1 while those panels do.
#pragma once

enum { MAX_TOKENS = 4 };

INLINE void multiply(kind k, int tokens, const op *o, size_t token, size_t begin, size_t end) {
    float totals[MAX_TOKENS][SWEEP];
    for (int t = 0; t < tokens; t++) memset(totals[t], 0, (end - begin) * PANEL * sizeof(float));

    run r = {.stride = is_dense(k) ? padded(o->columns) : o->columns / GROUP, .totals = totals};
    for (size_t column = 0; column < o->columns; column += RUN) {
        r.columns = min_size(RUN, o->columns - column);
        if (is_dense(k)) r.x = (const float *)o->input + token * r.stride + column;
        if (!is_dense(k)) r.x = (const group *)o->input + token * r.stride + column / GROUP;
        for (size_t panel = begin; panel < end; panel++) {
            r.row = (panel - begin) * PANEL;
            r.weights = (const uint8_t *)o->weights + panel * panel_bytes(k, o->columns) +
                        panel_bytes(k, column);
            if (is_dense(k)) dense_run(k, tokens, &r);
            if (k == INT4 || k == INT8) bytes_run(k, tokens, &r);
            if (k <= TERNARY) lookup_run(k, tokens, &r);
        }
    }

    for (int t = 0; t < tokens; t++) {
        size_t at = (token + t) * padded(o->rows) + begin * PANEL;
        for (size_t i = 0; i < (end - begin) * PANEL; i += LANES) {
            vfloat total = load(&totals[t][i]);
            if (o->extra) total += load((const float *)o->extra + at + i);
            store((float *)o->output + at + i, total);
        }
    }
}

INLINE void multiply_all(kind k, int together, const op *o, size_t tokens, size_t begin,
                         size_t end) {
    size_t sweep = tokens == 1 ? 1 : SWEEP / PANEL;
    for (size_t panel = begin; panel < end; panel += sweep) {
        size_t last = min_size(end, panel + sweep), token = 0;
        for (; token + together <= tokens; token += together)
            multiply(k, together, o, token, panel, last);
        for (; token < tokens; token++) multiply(k, 1, o, token, panel, last);
    }
}

KERNEL void matmul(const op *o, const step *s, size_t begin, size_t end) {
    switch (o->kind) {
    case BINARY: multiply_all(BINARY, 2, o, s->tokens, begin, end); break;
    case TERNARY: multiply_all(TERNARY, 2, o, s->tokens, begin, end); break;
    case INT4: multiply_all(INT4, 4, o, s->tokens, begin, end); break;
    case INT8: multiply_all(INT8, 4, o, s->tokens, begin, end); break;
    case F16: multiply_all(F16, 4, o, s->tokens, begin, end); break;
    case BF16: multiply_all(BF16, 4, o, s->tokens, begin, end); break;
    default: multiply_all(F32, 4, o, s->tokens, begin, end); break;
    }
}
