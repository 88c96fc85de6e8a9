// The part of a matrix product that a kernel takes at once: some tokens times some panels.
#pragma once

typedef struct {
    const op *op;
    loose input;
    size_t first_token, tokens;
    size_t first_panel, panels, apart; // Its panels are `apart` apart in the matrix.
} batch;

// The block that holds a column of one of the batch's panels.
INLINE const uint8_t *weights_of(const batch *b, size_t panel, size_t column) {
    const op *o = b->op;
    return (const uint8_t *)o->weights +
           (b->first_panel + panel * b->apart) * panel_bytes(o->kind, o->columns) +
           panel_bytes(o->kind, column);
}

INLINE void write_totals(const batch *b, size_t token, size_t panel, const float totals[PANEL]) {
    const op *o = b->op;
    size_t at =
        (b->first_token + token) * padded(o->rows) + (b->first_panel + panel * b->apart) * PANEL;
    for (size_t i = 0; i < PANEL; i += LANES) {
        vfloat total = load(totals + i);
        if (o->extra) total += load((const float *)o->extra + at + i);
        store((float *)o->output + at + i, total);
    }
}
