// Shares out the items of an op, or of a packing, among a pool's threads.
#include "run.h"

#include <stdatomic.h>

typedef struct {
    const tier *tier;
    const op *op;
    const step *step;
    const packing *packing;
} job;

static void op_task(const void *context, size_t begin, size_t end) {
    const job *j = context;
    j->tier->kernels[j->op->type](j->op, j->step, begin, end);
}

static void packing_task(const void *context, size_t begin, size_t end) {
    const job *j = context;
    j->tier->pack(j->packing, begin, end);
}

void run_op(pool *p, const tier *t, const costs c[2], const op *o, step *s) {
    s->plan = has_plans(o) ? cheapest_plan(&c[o->qtype], s->tokens) : (plan){0, DOTS};
    s->threads = pool_threads(p);
    s->longest = 0;
    for (size_t t = 0; (o->type == SPLIT_ATTEND || o->type == ATTEND) && t < s->tokens; t++)
        s->longest = max_size(s->longest, (size_t)s->positions[t] / PAGE + 1);
    pool_run(p, op_task, &(job){.tier = t, .op = o, .step = s}, descriptors[o->type].items(o, s));
    if (o->type == SELECT) s->tokens = s->output_count;
}

void run_packing(pool *p, const tier *t, const packing *m) {
    pool_run(p, packing_task, &(job){.tier = t, .packing = m}, ceil_div(m->rows, PANEL));
}

typedef struct {
    const uint8_t *bytes;
    size_t streams;
    bool prefetches;
    atomic_size_t *sum;
} reading;

static void reading_task(const void *context, size_t begin, size_t end) {
    const reading r = *(const reading *)context;
    size_t part = (end - begin) * READ_UNIT / r.streams, sum = 0;
    for (size_t at = begin * READ_UNIT; at < begin * READ_UNIT + part; at += 64) {
        for (size_t stream = 0; stream < r.streams; stream++) {
            const uint8_t *line = r.bytes + at + stream * part;
            if (r.prefetches) __builtin_prefetch((const void *)((uintptr_t)line + AHEAD), 0, 2);
            sum += *line; // One byte of a cache line brings in all of it.
        }
    }
    *r.sum += sum;
}

size_t run_reading(pool *p, const void *memory, size_t bytes, size_t streams, bool prefetches) {
    atomic_size_t sum = 0;
    pool_run(p, reading_task, &(reading){memory, streams, prefetches, &sum}, bytes / READ_UNIT);
    return sum;
}
