#define _POSIX_C_SOURCE 200112L
#include "costs.h"

#include <math.h>
#include <stdlib.h>

#include "pool.h"

// About the rows that share a strip's tables once threads have split a matrix.
enum { ROWS = 512, COLUMNS = 1024, FEW = 4, MORE = 16, ROUNDS = 5 };

typedef struct {
    float input[STRIP * COLUMNS], output[STRIP * ROWS];
    uint8_t quantized[STRIP * COLUMNS / RUN * QUANTIZED_RUN_BYTES];
    uint8_t weights[ROWS * COLUMNS / 2];
} trial;

static bool has_method(kind k, method m) {
    return k == BINARY || m != SHARED_LOOKUPS;
}

static void keep_best_time(const tier *t, kind k, trial *x, size_t tokens, plan p, float *best) {
    const step s = {.tokens = tokens, .threads = 1, .plan = p};
    const op quantize = {QUANTIZE, k, .columns = COLUMNS, .input = x->input,
                         .output = x->quantized};
    const op product = {MATMUL,
                        k,
                        ROWS,
                        COLUMNS,
                        .input = x->quantized,
                        .weights = x->weights,
                        .output = x->output};
    double start = monotonic_seconds();
    t->kernels[QUANTIZE](&quantize, &s, 0, descriptors[QUANTIZE].items(&quantize, &s));
    double middle = monotonic_seconds();
    t->kernels[MATMUL](&product, &s, 0, descriptors[MATMUL].items(&product, &s));
    // A real matrix has about eight times these rows for each input.
    *best = fminf(*best, (float)((middle - start) / 8 + monotonic_seconds() - middle));
}

void measure_costs(const tier *t, kind k, costs *c) {
    trial *x;
    if (posix_memalign((void **)&x, 64, sizeof *x)) return;
    for (size_t i = 0; i < STRIP * COLUMNS; i++) x->input[i] = (float)(i % 255);
    uint32_t random = 1; // With this bit clear, no scale is infinite.
    for (size_t i = 0; i < sizeof x->weights; i++)
        x->weights[i] = (uint8_t)((random = random * 1664525 + 1013904223) >> 24 & 0xBF);

    float few[METHODS], more[METHODS];
    c->half_strip = c->strip = INFINITY;
    for (method m = 0; m < METHODS; m++) few[m] = more[m] = INFINITY;
    for (int round = 0; round < ROUNDS; round++) { // Taking turns spreads any noise over them all.
        for (method m = 0; m < METHODS; m++) {
            if (!has_method(k, m)) continue;
            keep_best_time(t, k, x, FEW, (plan){0, m}, &few[m]);
            keep_best_time(t, k, x, MORE, (plan){0, m}, &more[m]);
        }
        keep_best_time(t, k, x, STRIP / 2, (plan){STRIP / 2, LOOKUPS}, &c->half_strip);
        keep_best_time(t, k, x, STRIP, (plan){STRIP, LOOKUPS}, &c->strip);
    }
    for (method m = 0; m < METHODS; m++) {
        c->per_token[m] = has_method(k, m) ? (more[m] - few[m]) / (MORE - FEW) : 0;
        c->fixed[m] = few[m] - FEW * c->per_token[m];
    }
    free(x);
}

static float cost_of(const costs *c, plan p, size_t tokens) {
    size_t rest = p.in_strips % STRIP, loose = tokens - p.in_strips;
    return (float)(p.in_strips / STRIP) * c->strip +
           (rest > STRIP / 2 ? c->strip
            : rest           ? c->half_strip
                             : 0) +
           (loose ? c->fixed[p.method] + (float)loose * c->per_token[p.method] : 0);
}

plan cheapest_plan(const costs *c, kind k, size_t tokens) {
    plan best = {0, LOOKUPS};
    size_t rest = tokens % STRIP, whole = tokens - rest;
    const size_t in_strips[] = {0, whole, rest >= STRIP / 2 ? whole + STRIP / 2 : whole,
                                rest >= STRIP / 4 ? tokens : whole};
    for (size_t i = 0; tokens > 1 && i < sizeof in_strips / sizeof *in_strips; i++) {
        for (plan p = {in_strips[i], 0}; p.method < METHODS; p.method++)
            if (has_method(k, p.method) && cost_of(c, p, tokens) < cost_of(c, best, tokens))
                best = p;
    }
    return best;
}
