// The product with a dense matrix of few rows, such as a DeltaNet's gates, in two ops.
#pragma once

// An item is one run of one panel.
KERNEL void dense_runs(const op *o, const step *s, size_t begin, size_t end) {
    const size_t runs = ceil_div(o->columns, RUN);
    _Alignas(64) sweep_totals sums[BATCH];
    for (size_t item = begin; item < end; item++) {
        size_t run = item % runs, column = run * RUN;
        batch b = {o, .first_panel = item / runs, .panels = 1};
        for (; b.first_token < s->tokens; b.first_token += BATCH) {
            b.tokens = min_size(BATCH, s->tokens - b.first_token);
            for (size_t t = 0; t < b.tokens; t++) memset(&sums[t][0], 0, PANEL * sizeof(float));
            run_kernels[DOTS][o->qtype](&b, column, min_size(RUN, o->columns - column), sums);
            for (size_t t = 0; t < b.tokens; t++) {
                size_t at = ((b.first_token + t) * runs + run) * padded(o->rows);
                memcpy((float *)o->output + at + b.first_panel * PANEL, sums[t],
                       PANEL * sizeof(float));
            }
        }
    }
}

KERNEL void add_runs(const op *o, const step *s, size_t begin, size_t end) {
    const size_t runs = ceil_div(o->columns, RUN), width = padded(o->rows);
    for (size_t token = begin; token < end; token++) {
        const float *sums = (const float *)o->input + token * runs * width;
        for (size_t row = 0; row < width; row += LANES) {
            vfloat total = {0};
            for (size_t run = 0; run < runs; run++) total += load(sums + run * width + row);
            if (o->extra) total += load((const float *)o->extra + token * width + row);
            store((float *)o->output + token * width + row, total);
        }
    }
}
