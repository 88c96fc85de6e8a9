// The part of a matrix product that a kernel takes at once: some tokens times some panels.
#pragma once

typedef struct {
    const op *op;
    loose input;
    size_t first_token, tokens;
    size_t first_panel, panels;
} batch;

// The block that holds a column of one of the batch's panels.
INLINE const uint8_t *weights_of(const batch *b, size_t panel, size_t column) {
    const op *o = b->op;
    return (const uint8_t *)o->weights +
           (b->first_panel + panel) * panel_bytes(o->qtype, o->columns) +
           panel_bytes(o->qtype, column);
}

// The prefetch distance in bytes, from a run of one of the batch's panels. Near the panel's end it
// reaches into the panel that takes this one's place in the next batch.
INLINE size_t lead(qtype qt, const batch *b, size_t column) {
    size_t runs = ceil_div(AHEAD, panel_bytes(qt, RUN)), columns = b->op->columns;
    return panel_bytes(qt, runs * RUN +
                               (column + runs * RUN < columns ? 0 : (b->panels - 1) * columns));
}

KERNEL void activate(activation function, const float bias[PANEL], float totals[PANEL]) {
    UNROLL_BY_4
    for (size_t i = 0; i < PANEL; i += LANES) {
        vfloat x = load(totals + i) + load(bias + i);
        store(totals + i, function == IDENTITY    ? x
                          : function == GELU_TANH ? gelu_tanh(x)
                                                  : gelu_erf(x));
    }
}

// Finishes one token's totals for a panel, which it may overwrite, and outputs them.
INLINE void write_totals(const batch *b, size_t token, size_t panel, float totals[PANEL]) {
    const op *o = b->op;
    const float *bias = o->constants;
    if (bias) activate(o->activation, bias + (b->first_panel + panel) * PANEL, totals);
    size_t at = (b->first_token + token) * padded(o->rows) + (b->first_panel + panel) * PANEL;
    for (size_t i = 0; i < PANEL; i += LANES) {
        vfloat total = load(totals + i);
        if (o->extra) total += load((const float *)o->extra + at + i);
        store((float *)o->output + at + i, total);
    }
}
