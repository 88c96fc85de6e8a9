#include "run.h"

// Small enough that no product of sizes below can overflow.
enum { MAX_WIDTH = 1 << 25, MAX_COUNT = 1 << 12 };
enum { READ_UNIT = 1 << 16, READ_STREAMS = 4 }; // On Zen 3, four streams read 15% faster than one.

bool op_is_valid(const op *o) {
    if ((unsigned)o->type >= OP_TYPES || (unsigned)o->kind >= KINDS) return false;
    if (o->type == ROTATE || o->type == ATTEND)
        return (o->kind == F16 || o->kind == INT8 || o->kind == INT4) &&
               o->head_dim % block_columns(o->kind) == 0 && o->kv_heads && o->heads &&
               o->heads <= MAX_COUNT && o->heads % o->kv_heads == 0 && o->head_dim &&
               o->head_dim <= MAX_HEAD && o->head_dim % 16 == 0 && o->layer < MAX_COUNT &&
               !o->weights == !o->extra;
    if (o->rows > MAX_WIDTH || !o->columns || o->columns > MAX_WIDTH || o->columns % 16)
        return false;
    if (o->type == QUANTIZE) return o->columns % GROUP == 0;
    return (o->type != EMBED && o->type != MATMUL) || o->columns % block_columns(o->kind) == 0;
}

extents op_extents(const op *o, size_t tokens) {
    size_t column = tokens * sizeof(float);
    size_t floats = padded(o->columns) * column;
    size_t groups = ceil_div(o->columns, RUN) * tokens * QUANTIZED_RUN_BYTES;
    size_t panels = ceil_div(o->rows, PANEL) * panel_bytes(o->kind, o->columns);
    size_t rows = padded(o->rows) * column, queries = padded(o->heads * o->head_dim) * column;
    size_t qkv = padded((o->heads + 2 * o->kv_heads) * o->head_dim) * column;
    size_t page = (o->layer + 1) * o->kv_heads * head_bytes(o);
    size_t gain = o->weights ? o->head_dim * sizeof(float) : 0;
    switch (o->type) {
    case EMBED: return (extents){0, panels, 0, floats, 0};
    case NORM: return (extents){floats, o->columns * sizeof(float), 0, floats, 0};
    case QUANTIZE: return (extents){floats, 0, 0, groups, 0};
    case MATMUL:
        return (extents){is_dense(o->kind) ? floats : groups, panels, o->extra ? rows : 0, rows, 0};
    case SWIGLU: return (extents){padded(2 * o->columns) * column, 0, 0, floats, 0};
    case ROTATE: return (extents){qkv, gain, gain, queries, page};
    case ATTEND: return (extents){queries, 0, 0, queries, page};
    default: return (extents){floats, 0, 0, floats, 0};
    }
}

static size_t op_items(const op *o, const step *s) {
    size_t strips = uses_strips(o, s) ? ceil_div(s->tokens, STRIP) : 0;
    switch (o->type) {
    case QUANTIZE: return (strips ? strips : s->tokens) * ceil_div(o->columns, SLICE);
    case SWIGLU: return s->tokens * ceil_div(o->columns, SLICE);
    case MATMUL:
        if (strips) return strips * ceil_div(o->rows, STRIP_ITEM * PANEL);
        return s->tokens ? ceil_div(o->rows, PANEL) : 0;
    case ROTATE: return o->kv_heads * s->tokens;
    case ATTEND:
        return o->kv_heads * ceil_div(s->tokens * o->heads / o->kv_heads, queries_per_item(o, s));
    case SELECT: return s->output_count;
    default: return s->tokens;
    }
}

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

void run_op(pool *p, const tier *t, const op *o, step *s) {
    s->threads = pool_threads(p);
    pool_run(p, op_task, &(job){.tier = t, .op = o, .step = s}, op_items(o, s));
    if (o->type == SELECT) s->tokens = s->output_count;
}

void run_packing(pool *p, const tier *t, const packing *m) {
    pool_run(p, packing_task, &(job){.tier = t, .packing = m}, ceil_div(m->rows, PANEL));
}

static void reading_task(const void *context, size_t begin, size_t end) {
    const volatile uint8_t *bytes = context; // One byte of a cache line brings in all of it.
    size_t part = (end - begin) * READ_UNIT / READ_STREAMS;
    for (size_t at = begin * READ_UNIT; at < begin * READ_UNIT + part; at += 64)
        for (size_t stream = 0; stream < READ_STREAMS; stream++) (void)bytes[at + stream * part];
}

void run_reading(pool *p, const void *memory, size_t bytes) {
    pool_run(p, reading_task, memory, bytes / READ_UNIT);
}
