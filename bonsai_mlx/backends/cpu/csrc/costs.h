// Choosing among the kernels for 1-bit and ternary weights, by timing them on this processor.
// The kernels all give the same bits, so a poor choice costs only time.
#pragma once

#include "ops.h"

enum { FEW_TOKENS = 4, MORE_TOKENS = STRIP };

// Times on a matrix of one size. Only their ratios matter.
typedef struct {
    float few[METHODS], more[METHODS], half_strip, strip;
} costs;

// Fills in the costs in a few milliseconds, on the calling thread. Leaves them if memory is short.
void measure_costs(const tier *, qtype, costs *);

// A lone token always takes lookups, so the costs need not have been measured for it.
plan cheapest_plan(const costs *, size_t tokens);
