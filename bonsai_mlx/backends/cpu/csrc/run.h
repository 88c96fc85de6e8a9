// Running ops on a pool.
#pragma once

#include "costs.h"
#include "pool.h"

// The two costs are for 1-bit weights and for ternary weights.
void run_op(pool *, const tier *, const costs[2], const op *, step *);
void run_packing(pool *, const tier *, const packing *);

// Reads memory and does nothing with it, to measure the bandwidth.
void run_reading(pool *, const void *memory, size_t bytes);
