// Times the kernels for 1-bit and ternary weights, and plans each product from those timings.
#define _POSIX_C_SOURCE 200112L
#include "costs.h"

#include <stdlib.h>
#include <string.h>

#include "pool.h"

enum { ROWS = 1024, COLUMNS = 1024, ROUNDS = 5, TIMINGS = sizeof(costs) / sizeof(float) };

typedef struct {
    float input[STRIP * COLUMNS], output[STRIP * ROWS];
    uint8_t quantized[STRIP * COLUMNS / RUN * QUANTIZED_RUN_BYTES];
    uint8_t weights[ROWS * COLUMNS / 2];
} trial;

static float seconds(const tier *t, qtype qt, trial *x, size_t tokens, plan p) {
    const step s = {.tokens = tokens, .threads = 1, .plan = p};
    const op quantize = {QUANTIZE, qt, .columns = COLUMNS, .input = x->input,
                         .output = x->quantized};
    op product = {MATMUL, qt, ROWS, COLUMNS, .input = x->quantized, .output = x->output};
    product.weights = x->weights;
    double start = monotonic_seconds();
    t->kernels[QUANTIZE](&quantize, &s, 0, descriptors[QUANTIZE].items(&quantize, &s));
    double middle = monotonic_seconds();
    t->kernels[MATMUL](&product, &s, 0, descriptors[MATMUL].items(&product, &s));
    // A real matrix has about four times these rows for each input. No time is 0, on any clock.
    double time = (middle - start) / 4 + monotonic_seconds() - middle + 1e-9;
    // These weights are in the cache. Only lookups hide all of their wait for memory.
    return (float)(p.in_strips || p.method != LOOKUPS ? 1.07 * time : time);
}

// Times every method, as a share of the total, since a machine's speed can halve at any moment.
static void time_each(const tier *t, qtype qt, trial *x, float shares[TIMINGS]) {
    costs c;
    for (method m = 0; m < METHODS; m++) c.few[m] = seconds(t, qt, x, FEW_TOKENS, (plan){0, m});
    for (method m = 0; m < METHODS; m++) c.more[m] = seconds(t, qt, x, MORE_TOKENS, (plan){0, m});
    c.strip = seconds(t, qt, x, STRIP, (plan){STRIP, LOOKUPS});
    c.half_strip = seconds(t, qt, x, STRIP / 2, (plan){STRIP / 2, LOOKUPS});
    memcpy(shares, &c, sizeof c);
    float sum = 0;
    for (int i = 0; i < TIMINGS; i++) sum += shares[i];
    for (int i = 0; i < TIMINGS; i++) shares[i] /= sum;
}

static int ascending(const void *a, const void *b) {
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

void measure_costs(const tier *t, qtype qt, costs *c) {
    trial *x;
    if (posix_memalign((void **)&x, 64, sizeof *x)) return;
    for (size_t i = 0; i < STRIP * COLUMNS; i++) x->input[i] = (float)(i % 255);
    uint32_t random = 1; // With this bit clear, no scale is infinite.
    for (size_t i = 0; i < sizeof x->weights; i++)
        x->weights[i] = (uint8_t)((random = random * 1664525 + 1013904223) >> 24 & 0xBF);

    float rounds[ROUNDS][TIMINGS], samples[ROUNDS], medians[TIMINGS];
    for (int round = 0; round < ROUNDS; round++) time_each(t, qt, x, rounds[round]);
    for (int i = 0; i < TIMINGS; i++) {
        for (int round = 0; round < ROUNDS; round++) samples[round] = rounds[round][i];
        qsort(samples, ROUNDS, sizeof *samples, ascending);
        medians[i] = samples[ROUNDS / 2];
    }
    memcpy(c, medians, sizeof *c);
    free(x);
}

// The cost of tokens outside strips, interpolated between the two timings. Beyond those it is
// proportional, since extrapolating would magnify noise.
static float loose_cost(const costs *c, method m, size_t tokens) {
    if (!tokens || tokens >= MORE_TOKENS) return c->more[m] * (float)tokens / MORE_TOKENS;
    return c->few[m] +
           (c->more[m] - c->few[m]) * ((float)tokens - FEW_TOKENS) / (MORE_TOKENS - FEW_TOKENS);
}

static float cost_of(const costs *c, plan p, size_t tokens) {
    size_t rest = p.in_strips % STRIP, loose = tokens - p.in_strips;
    float last_strip = rest > STRIP / 2 ? c->strip : c->half_strip;
    return (float)(p.in_strips / STRIP) * c->strip + (rest ? last_strip : 0) +
           loose_cost(c, p.method, loose);
}

plan cheapest_plan(const costs *c, size_t tokens) {
    plan best = {0, LOOKUPS};
    size_t rest = tokens % STRIP, whole = tokens - rest;
    const size_t in_strips[] = {0, whole, rest >= STRIP / 2 ? whole + STRIP / 2 : whole,
                                rest >= STRIP / 4 ? tokens : whole};
    for (size_t i = 0; tokens > 1 && i < sizeof in_strips / sizeof *in_strips; i++) {
        for (plan p = {in_strips[i], 0}; p.method < METHODS; p.method++)
            if (cost_of(c, p, tokens) < cost_of(c, best, tokens)) best = p;
    }
    return best;
}
