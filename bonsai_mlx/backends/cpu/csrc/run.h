// Running ops on a pool.
#pragma once

#include "costs.h"
#include "pool.h"

// There are costs for 1-bit weights, and then for ternary.
void run_op(pool *, const tier *, const costs[2], const op *, step *);
void run_packing(pool *, const tier *, const packing *);

// Reads memory and does nothing with it, to measure the bandwidth.
void run_reading(pool *, const void *memory, size_t bytes);
