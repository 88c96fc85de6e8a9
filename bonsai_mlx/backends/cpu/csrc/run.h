// Running ops on a pool, and the sizes that their buffers must have.
#pragma once

#include "ops.h"
#include "pool.h"

// Bytes that an op touches in each buffer, and in each page, for up to `tokens` tokens.
typedef struct {
    size_t input, weights, extra, output, page;
} extents;

bool op_is_valid(const op *);
extents op_extents(const op *, size_t tokens);

void run_op(pool *, const tier *, const op *, step *);
void run_packing(pool *, const tier *, const packing *);

// Reads memory and does nothing with it, to measure the bandwidth.
void run_reading(pool *, const void *memory, size_t bytes);
