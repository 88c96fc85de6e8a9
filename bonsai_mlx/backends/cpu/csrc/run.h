// Running ops on a pool.
#pragma once

#include "costs.h"
#include "pool.h"

// The two costs are for 1-bit weights and for ternary weights.
void run_op(pool *, const tier *, const costs[2], const op *, step *);
void run_packing(pool *, const tier *, const packing *);

// Reads memory to time it, and returns the sum of each 64 bytes' first. `bytes` is a multiple of
// READ_UNIT. Each thread follows `streams` addresses at once, a power of two up to MAX_STREAMS.
enum { READ_UNIT = 1 << 16, MAX_STREAMS = 64 };
size_t run_reading(pool *, const void *memory, size_t bytes, size_t streams, bool prefetches);
