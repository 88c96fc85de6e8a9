// A pool of threads that share out ranges of items, and sleep when there are none.
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct pool pool;
typedef void task(const void *context, size_t begin, size_t end);

// The caller counts as one of the threads. Returns NULL if the others cannot be started.
pool *pool_create(size_t threads);
void pool_destroy(pool *);
size_t pool_threads(const pool *);

// Runs `run` over [0, items) and returns when all are done. One caller at a time; items < 2^32.
void pool_run(pool *, task *run, const void *context, size_t items);

// The kernels keep their scratch on the stack. If this thread's is too small for that, the job runs
// on a new thread. Returns false if that thread cannot be started.
bool call_with_large_stack(void *(*job)(void *), void *argument);

double monotonic_seconds(void);
