// The part of a matrix product that a kernel takes at once: some tokens times some panels.
#pragma once

enum { AHEAD = 8192 }; // Bytes from a load of weights to its prefetch. Measured on Zen 4.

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
           (b->first_panel + panel) * panel_bytes(o->kind, o->columns) +
           panel_bytes(o->kind, column);
}

// Bytes from a run of one of the batch's panels to the run that should be fetched meanwhile. Past
// the panel's end, that is in the panel which takes its place in the next batch.
INLINE size_t lead(kind k, const batch *b, size_t column) {
    size_t runs = ceil_div(AHEAD, panel_bytes(k, RUN)), columns = b->op->columns;
    return panel_bytes(k, runs * RUN +
                              (column + runs * RUN < columns ? 0 : (b->panels - 1) * columns));
}

INLINE void write_totals(const batch *b, size_t token, size_t panel, const float totals[PANEL]) {
    const op *o = b->op;
    size_t at = (b->first_token + token) * padded(o->rows) + (b->first_panel + panel) * PANEL;
    for (size_t i = 0; i < PANEL; i += LANES) {
        vfloat total = load(totals + i);
        if (o->extra) total += load((const float *)o->extra + at + i);
        store((float *)o->output + at + i, total);
    }
}
