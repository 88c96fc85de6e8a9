// Runs one packing or one step on a named tier, without Python, so that the kernels can run under
// qemu and under sanitizers. Each buffer is allocated by itself, at its exact size.
//
// stdin: the buffers, then the job, in 64-bit words. stdout: the buffers again.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "run.h"

enum { MAX_BUFFERS = 1024 };
static uint8_t *buffers[MAX_BUFFERS]; // Index 0 is NULL.
static size_t sizes[MAX_BUFFERS];

static size_t word(void) {
    uint64_t value;
    if (fread(&value, sizeof value, 1, stdin) != 1) abort();
    return value;
}

static void *buffer(void) {
    return buffers[word()];
}

static void pack(pool *p, const tier *t) {
    packing m = {0};
    m.qtype = (qtype)word(), m.rows = word(), m.columns = word();
    m.codes = buffer(), m.scales = buffer(), m.panels = buffer();
    ptrdiff_t blocks = (ptrdiff_t)(m.columns / block_columns(m.qtype));
    m.code_strides[1] = (ptrdiff_t)code_bytes(m.qtype), m.scale_strides[1] = sizeof(half);
    m.code_strides[0] = blocks * m.code_strides[1],
    m.scale_strides[0] = blocks * m.scale_strides[1];
    run_packing(p, t, &m);
}

static void run(pool *p, const tier *t) {
    static uint8_t *pages[MAX_BUFFERS];
    static float *slots[MAX_BUFFERS];
    step s = {.pages = pages, .slots = slots};
    const costs *given = buffer();
    costs c[2] = {*given, *given};
    if (!given->strip) measure_costs(t, BINARY, c), measure_costs(t, TERNARY, c + 1);
    s.tokens = word(), s.output_count = word();
    s.ids = buffer(), s.positions = buffer(), s.first_pages = buffer(), s.outputs = buffer();
    s.rope_table = buffer();
    for (size_t i = 0, count = word(); i < count; i++) pages[i] = buffer();
    s.given = buffer(), s.spans = buffer(), s.span_count = word();
    for (size_t i = 0; i < s.span_count; i++) slots[i] = buffer();
    for (size_t left = word(); left; left--) {
        op o = {.type = (op_type)word()};
        o.output = buffer(), o.input = buffer(), o.weights = buffer(), o.extra = buffer();
        o.constants = buffer();
        o.qtype = (qtype)word(), o.rows = word(), o.columns = word();
        o.heads = word(), o.kv_heads = word(), o.head_dim = word(), o.layer = word();
        o.rope_dims = word(), o.block = word(), o.kv_bits = word();
        o.gated = (int)word(), o.cyclic = (int)word(), o.activation = (activation)word();
        memcpy(&o.epsilon, &(uint32_t){(uint32_t)word()}, sizeof o.epsilon);
        run_op(p, t, c, &o, &s);
    }
}

int main(int count, char **arguments) {
    const tier *tiers[MAX_TIERS], **t = tiers;
    supported_tiers(tiers);
    if (count == 1) {
        while (*t) puts((*t++)->name);
        return 0;
    }
    while (strcmp((*t)->name, arguments[1])) t++;

    size_t last = word();
    for (size_t i = 1; i <= last; i++) {
        sizes[i] = word();
        buffers[i] = malloc(sizes[i]);
        if (fread(buffers[i], 1, sizes[i], stdin) != sizes[i]) abort();
    }
    pool *p = pool_create((size_t)atoi(arguments[2]));
    (word() ? run : pack)(p, *t);
    pool_destroy(p);
    for (size_t i = 1; i <= last; i++) fwrite(buffers[i], 1, sizes[i], stdout);
    return 0;
}
