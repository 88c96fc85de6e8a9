// Choosing among the kernels for 1-bit and ternary weights, by timing them on this processor.
// They all give the same bits, so a poor choice costs only time.
#pragma once

#include "ops.h"

enum { FEW_TOKENS = 4, MORE_TOKENS = STRIP };

// Times on a matrix of one size. Only their ratios matter.
typedef struct {
    float few[METHODS], more[METHODS], half_strip, strip;
} costs;

// Takes a few milliseconds, on the calling thread. If memory is short, it changes nothing.
void measure_costs(const tier *, kind, costs *);

// Costs are not read for a lone token.
plan cheapest_plan(const costs *, kind, size_t tokens);
