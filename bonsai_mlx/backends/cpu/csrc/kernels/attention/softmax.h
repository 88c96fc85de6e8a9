// Softmax of each token's row. Between two dense products, this gives attention without pages.
//
// Limits  `extra`, if given, says how many of its first columns each row may see. The rest,
//         padding included, get a weight of zero. The output may be the input.
#pragma once

KERNEL void softmax_rows(const op *o, const step *s, size_t begin, size_t end) {
    (void)s;
    const uint32_t *limits = o->extra;
    size_t width = padded(o->columns);
    for (size_t token = begin; token < end; token++) {
        float *y = (float *)o->output + token * width;
        const float *x = (const float *)o->input + token * width;
        size_t visible = limits ? min_size(limits[token], o->columns) : o->columns;
        if (x != y) memmove(y, x, visible * sizeof(float));
        for (size_t at = visible; at < width; at++) y[at] = -__builtin_inff();

        vfloat peaks = load(y), sums[PANEL / LANES] = {0};
        for (size_t at = LANES; at < width; at += LANES) peaks = maximum(peaks, load(y + at));
        float peak = largest_lane(peaks);
        for (float *part = y; part < y + width; part += PANEL) {
            UNROLL
            for (int v = 0; v < PANEL / LANES; v++) {
                vfloat weight = exponential(load(part + v * LANES) - peak);
                store(part + v * LANES, weight);
                sums[v] += weight;
            }
        }
        float share = 1 / tree_sum(sums, PANEL / LANES);
        for (size_t at = 0; at < width; at += LANES) store(y + at, load(y + at) * share);
    }
}
