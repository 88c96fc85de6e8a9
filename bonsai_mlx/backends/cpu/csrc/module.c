// The Python binding. Python owns all memory; every size and index is checked here, before a
// kernel sees it. _native.pyi describes the functions.
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "run.h"

enum { MAX_THREADS = 1024, MAX_TOKENS = 1 << 16 };
static const double SIGNAL_INTERVAL = 0.05; // Seconds between looks at Ctrl-C.

static bool require(bool condition, const char *problem) {
    if (!condition && !PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, problem);
    return condition;
}

// Python buffers that are borrowed one by one, and released together.
typedef struct {
    Py_buffer *views;
    size_t count;
} loans;

static bool loans_init(loans *l, size_t capacity) {
    *l = (loans){calloc(capacity + 1, sizeof(Py_buffer)), 0};
    return l->views || PyErr_NoMemory();
}

static void loans_release(loans *l) {
    while (l->count) PyBuffer_Release(&l->views[--l->count]);
    free(l->views);
}

// Points `*to` at a contiguous buffer of at least `bytes`. None will do if no bytes are needed.
static bool borrow(loans *l, PyObject *object, size_t bytes, int flags, void *to) {
    void *pointer = NULL;
    if (object != Py_None || bytes) {
        Py_buffer *view = &l->views[l->count];
        if (PyObject_GetBuffer(object, view, flags)) return false;
        l->count++;
        pointer = view->buf;
        if (!require((size_t)view->len >= bytes, "a buffer is too small") ||
            !require(!bytes || (uintptr_t)pointer % sizeof(float) == 0, "a buffer is misaligned"))
            return false;
    }
    memcpy(to, &pointer, sizeof pointer);
    return true;
}

// A tier with its threads.
typedef struct {
    const tier *tier;
    pool *pool;
    costs *costs, given_costs[2];
    bool busy;
} device;

static void device_free(PyObject *capsule) {
    device *d = PyCapsule_GetPointer(capsule, "device");
    pool_destroy(d->pool);
    free(d);
}

// The GIL guards `busy`, and `busy` guards the pool while the GIL is released.
static device *device_claim(PyObject *capsule) {
    device *d = PyCapsule_GetPointer(capsule, "device");
    if (!d || !require(!d->busy, "the device is in use by another thread")) return NULL;
    d->busy = true;
    return d;
}

static PyObject *py_tiers(PyObject *module, PyObject *unused) {
    const tier *tiers[MAX_TIERS];
    supported_tiers(tiers);
    PyObject *names = PyList_New(0);
    for (const tier **t = tiers; *t && names; t++) {
        PyObject *name = PyUnicode_FromString((*t)->name);
        if (!name || PyList_Append(names, name)) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyObject *py_device(PyObject *module, PyObject *args) {
    const char *name;
    Py_ssize_t threads;
    const char *given = NULL;
    Py_ssize_t given_bytes = 0;
    if (!PyArg_ParseTuple(args, "sn|y#", &name, &threads, &given, &given_bytes) ||
        !require(!given || given_bytes == sizeof(costs), "the costs have the wrong size"))
        return NULL;
    const tier *tiers[MAX_TIERS], **t = tiers;
    supported_tiers(tiers);
    while (*t && strcmp((*t)->name, name)) t++;
    if (!require(*t, "this processor lacks the tier") ||
        !require(threads >= 1 && threads <= MAX_THREADS, "the thread count is out of range"))
        return NULL;

    device *d = malloc(sizeof *d);
    if (!d) return PyErr_NoMemory();
    static costs measured[MAX_TIERS][2]; // Once for each process. The GIL guards them.
    *d = (device){*t, pool_create((size_t)threads),
                  .costs = given ? d->given_costs : measured[t - tiers]};
    for (qtype qt = BINARY; given && qt <= TERNARY; qt++)
        memcpy(&d->costs[qt], given, sizeof(costs));
    if (d->pool) return PyCapsule_New(d, "device", device_free);
    free(d);
    return PyErr_Format(PyExc_OSError, "cannot start %zd threads", threads);
}

// Borrows bytes [rows, blocks, `bytes`], of which only the last axis need be contiguous.
static Py_buffer *borrow_blocks(loans *l, PyObject *object, size_t bytes) {
    Py_buffer *v = &l->views[l->count];
    if (PyObject_GetBuffer(object, v, PyBUF_STRIDES)) return NULL;
    l->count++;
    bool fits =
        v->ndim == 3 && v->itemsize == 1 && (size_t)v->shape[2] == bytes && v->strides[2] == 1;
    return require(fits, "blocks have the wrong shape") ? v : NULL;
}

static bool describe_packing(loans *l, PyObject *codes, PyObject *scales, PyObject *panels,
                             packing *m) {
    Py_buffer *c = borrow_blocks(l, codes, code_bytes(m->qtype));
    Py_buffer *s = !c || is_dense(m->qtype) ? c : borrow_blocks(l, scales, sizeof(half));
    if (!s || !require(s->shape[0] == c->shape[0] && s->shape[1] == c->shape[1],
                       "scales do not match codes"))
        return false;
    m->rows = (size_t)c->shape[0];
    m->columns = (size_t)c->shape[1] * block_columns(m->qtype);
    m->codes = c->buf;
    m->scales = s->buf;
    for (int i = 0; i < 2; i++) {
        m->code_strides[i] = c->strides[i];
        m->scale_strides[i] = s->strides[i];
    }
    op use = {.type = EMBED, .qtype = m->qtype, .rows = m->rows, .columns = m->columns};
    return require(op_is_valid(&use), "the matrix has an unusable shape") &&
           borrow(l, panels, descriptors[EMBED].extents(&use, 0).weights, PyBUF_WRITABLE,
                  &m->panels);
}

static PyObject *py_pack(PyObject *module, PyObject *args) {
    PyObject *capsule, *codes, *scales, *panels;
    unsigned qt;
    loans l;
    if (!PyArg_ParseTuple(args, "OIOOO", &capsule, &qt, &codes, &scales, &panels) ||
        !require(qt < QTYPES, "no such quant type") || !loans_init(&l, 3))
        return NULL;
    packing m = {.qtype = (qtype)qt};
    device *d = describe_packing(&l, codes, scales, panels, &m) ? device_claim(capsule) : NULL;
    if (d) {
        Py_BEGIN_ALLOW_THREADS
        run_packing(d->pool, d->tier, &m);
        Py_END_ALLOW_THREADS
        d->busy = false;
    }
    loans_release(&l);
    return d ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_read(PyObject *module, PyObject *args) {
    PyObject *capsule;
    Py_buffer view;
    unsigned streams;
    int prefetches;
    if (!PyArg_ParseTuple(args, "Oy*Ip", &capsule, &view, &streams, &prefetches)) return NULL;
    bool divides = view.len % READ_UNIT == 0 && streams && MAX_STREAMS % streams == 0;
    device *d =
        require(divides, "the streams do not divide the memory") ? device_claim(capsule) : NULL;
    size_t sum = 0;
    if (d) {
        sum = run_reading(d->pool, view.buf, (size_t)view.len, streams, prefetches);
        d->busy = false;
    }
    PyBuffer_Release(&view);
    return d ? PyLong_FromSize_t(sum) : NULL;
}

// Ops with their buffers, and what they ask of a step.
typedef struct {
    op *ops;
    size_t count, capacity;
    size_t vocabulary, page_bytes, slot_bytes, rope_bytes, given_bytes;
    bool has_plans[2]; // For 1-bit and for ternary weights.
    loans loans;
} program;

static void program_free(PyObject *capsule) {
    program *p = PyCapsule_GetPointer(capsule, "program");
    loans_release(&p->loans);
    free(p->ops);
    free(p);
}

static bool add_op(program *p, PyObject *fields) {
    op *o = &p->ops[p->count++];
    PyObject *input, *weights, *extra, *constants, *output;
    if (!PyArg_Parse(fields, "(IOOOOOInnnnnnnnnppIf)", &o->type, &output, &input, &weights, &extra,
                     &constants, &o->qtype, &o->rows, &o->columns, &o->heads, &o->kv_heads,
                     &o->head_dim, &o->layer, &o->rope_dims, &o->block, &o->kv_bits, &o->gated,
                     &o->cyclic, &o->activation, &o->epsilon))
        return false;
    o->weights = weights == Py_None ? NULL : weights; // Placeholders: only presence matters yet.
    o->extra = extra == Py_None ? NULL : extra;
    o->constants = constants == Py_None ? NULL : constants;
    if (!require(op_is_valid(o), "an op has an unusable shape")) return false;

    extents needs = descriptors[o->type].extents(o, p->capacity);
    if (o->type == EMBED) p->vocabulary = min_size(p->vocabulary, o->rows);
    if (has_plans(o)) p->has_plans[o->qtype] = true;
    p->page_bytes = max_size(p->page_bytes, needs.page);
    p->slot_bytes = max_size(p->slot_bytes, needs.slot);
    p->rope_bytes = max_size(p->rope_bytes, needs.rope_table);
    p->given_bytes = max_size(p->given_bytes, needs.given);
    return borrow(&p->loans, input, needs.input, PyBUF_SIMPLE, &o->input) &&
           borrow(&p->loans, weights, needs.weights, PyBUF_SIMPLE, &o->weights) &&
           borrow(&p->loans, extra, needs.extra, PyBUF_SIMPLE, &o->extra) &&
           borrow(&p->loans, constants, needs.constants, PyBUF_SIMPLE, &o->constants) &&
           borrow(&p->loans, output, needs.output, PyBUF_WRITABLE, &o->output);
}

static PyObject *py_program(PyObject *module, PyObject *args) {
    PyObject *ops;
    Py_ssize_t capacity;
    if (!PyArg_ParseTuple(args, "O!n", &PyTuple_Type, &ops, &capacity) ||
        !require(capacity >= 1 && capacity <= MAX_TOKENS, "the capacity is out of range"))
        return NULL;
    size_t count = (size_t)PyTuple_Size(ops);
    program *p = malloc(sizeof *p);
    if (!p) return PyErr_NoMemory();
    *p = (program){calloc(count + 1, sizeof(op)), .capacity = (size_t)capacity,
                   .vocabulary = INT32_MAX};
    PyObject *capsule = PyCapsule_New(p, "program", program_free);
    bool ok = capsule && (p->ops || PyErr_NoMemory()) && loans_init(&p->loans, 5 * count);
    for (size_t i = 0; ok && i < count; i++) ok = add_op(p, PyTuple_GetItem(ops, (Py_ssize_t)i));
    if (!ok) Py_CLEAR(capsule);
    return capsule;
}

// The spans must lie end to end over the step's tokens, each on a slot of its own.
static bool spans_are_valid(const step *s) {
    size_t token = 0, row = 0;
    bool ok = true;
    for (size_t i = 0; ok && i < s->span_count; i++) {
        const span *n = &s->spans[i];
        size_t count = (size_t)n->count, replayed = (size_t)n->replayed;
        ok = (size_t)n->first == token && (size_t)n->first_row == row && count &&
             count <= s->tokens && replayed <= MAX_PENDING &&
             (size_t)n->pending <= min_size(MAX_PENDING, replayed + count);
        for (size_t j = 0; j < i; j++) ok &= s->slots[j] != s->slots[i];
        token += count, row += replayed + count;
    }
    return require(ok && token == s->tokens, "a span or slot is out of range");
}

static bool step_is_valid(const program *p, const step *s, size_t pages) {
    bool ok = !p->slot_bytes || spans_are_valid(s);
    for (size_t t = 0; t < s->tokens; t++) ok &= (size_t)s->ids[t] < p->vocabulary;
    for (size_t t = 0; p->page_bytes && t < s->tokens; t++)
        ok &= s->positions[t] >= 0 && s->first_pages[t] >= 0 &&
              (size_t)s->first_pages[t] + (size_t)s->positions[t] / PAGE < pages;
    for (size_t i = 0; i < s->output_count; i++) ok &= (size_t)s->outputs[i] < s->tokens;
    return require(ok, "a token, position or output is out of range");
}

typedef struct {
    const device *device;
    const program *program;
    const op *next, *end;
    step *step;
} progress;

static bool lacks_costs(const progress *at, qtype qt) {
    return at->step->tokens > 1 && at->program->has_plans[qt] && !at->device->costs[qt].strip;
}

static void *measure_missing_costs(void *argument) {
    const progress *at = argument;
    for (qtype qt = BINARY; qt <= TERNARY; qt++)
        if (lacks_costs(at, qt)) measure_costs(at->device->tier, qt, &at->device->costs[qt]);
    return NULL;
}

static void *run_for_a_while(void *argument) {
    progress *at = argument;
    double pause = monotonic_seconds() + SIGNAL_INTERVAL;
    do run_op(at->device->pool, at->device->tier, at->device->costs, at->next++, at->step);
    while (at->next < at->end && monotonic_seconds() < pause);
    return NULL;
}

static bool run_program(PyObject *capsule, const program *p, step *s) {
    device *d = device_claim(capsule);
    if (!d) return false;
    progress at = {d, p, p->ops, p->ops + p->count, s};
    if (lacks_costs(&at, BINARY) || lacks_costs(&at, TERNARY))
        call_with_large_stack(measure_missing_costs, &at);
    bool ran = !lacks_costs(&at, BINARY) && !lacks_costs(&at, TERNARY);
    while (ran && at.next < at.end && PyErr_CheckSignals() == 0) {
        Py_BEGIN_ALLOW_THREADS
        ran = call_with_large_stack(run_for_a_while, &at);
        Py_END_ALLOW_THREADS
    }
    d->busy = false;
    if (!ran) PyErr_NoMemory();
    return at.next == at.end;
}

// Returns where each buffer of a tuple starts, or NULL. The caller frees the list.
static void *borrow_each(loans *l, PyObject *tuple, size_t count, size_t bytes) {
    void **starts = calloc(count + 1, sizeof *starts);
    bool ok = starts || PyErr_NoMemory();
    for (size_t i = 0; ok && i < count; i++)
        ok = borrow(l, PyTuple_GetItem(tuple, (Py_ssize_t)i), bytes, PyBUF_WRITABLE, &starts[i]);
    if (ok) return starts;
    free(starts);
    return NULL;
}

static PyObject *py_run(PyObject *module, PyObject *args) {
    PyObject *capsule, *recorded, *ids, *positions, *first_pages, *outputs, *rope_table, *pages;
    PyObject *given = Py_None, *spans = Py_None, *slots = NULL;
    if (!PyArg_ParseTuple(args, "OOOOOOOO!|OOO!", &capsule, &recorded, &ids, &positions,
                          &first_pages, &outputs, &rope_table, &PyTuple_Type, &pages, &given,
                          &spans, &PyTuple_Type, &slots))
        return NULL;
    const program *p = PyCapsule_GetPointer(recorded, "program");
    size_t page_count = (size_t)PyTuple_Size(pages);
    step s = {.tokens = (size_t)PyObject_Length(ids),
              .output_count = (size_t)PyObject_Length(outputs),
              .span_count = slots ? (size_t)PyTuple_Size(slots) : 0};
    loans l;
    if (PyErr_Occurred() ||
        !require(s.tokens <= p->capacity && s.output_count <= s.tokens, "the step is too large") ||
        !loans_init(&l, 7 + page_count + s.span_count))
        return NULL;

    size_t bytes = s.tokens * sizeof(int32_t);
    bool ok = borrow(&l, ids, bytes, PyBUF_SIMPLE, &s.ids) &&
              borrow(&l, positions, bytes, PyBUF_SIMPLE, &s.positions) &&
              borrow(&l, first_pages, bytes, PyBUF_SIMPLE, &s.first_pages) &&
              borrow(&l, outputs, s.output_count * sizeof(int32_t), PyBUF_SIMPLE, &s.outputs) &&
              borrow(&l, rope_table, s.tokens * p->rope_bytes, PyBUF_SIMPLE, &s.rope_table) &&
              borrow(&l, given, s.tokens * p->given_bytes, PyBUF_SIMPLE, &s.given) &&
              borrow(&l, spans, s.span_count * sizeof(span), PyBUF_SIMPLE, &s.spans) &&
              (s.pages = borrow_each(&l, pages, page_count, p->page_bytes)) &&
              (s.slots = borrow_each(&l, slots, s.span_count, p->slot_bytes)) &&
              step_is_valid(p, &s, page_count) && run_program(capsule, p, &s);
    loans_release(&l);
    free((void *)s.pages);
    free((void *)s.slots);
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef functions[] = {
    {"tiers", py_tiers, METH_NOARGS, NULL},
    {"device", py_device, METH_VARARGS, NULL},
    {"pack", py_pack, METH_VARARGS, NULL},
    {"program", py_program, METH_VARARGS, NULL},
    {"read", py_read, METH_VARARGS, NULL},
    {"run", py_run, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

#define AS_WORD(name, ...) #name " "

PyMODINIT_FUNC PyInit__native(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", .m_methods = functions};
    PyObject *module = PyModule_Create(&definition);
    if (module &&
        (PyModule_AddIntMacro(module, QUANTIZED_RUN_BYTES) || PyModule_AddIntMacro(module, PANEL) ||
         PyModule_AddIntMacro(module, MAX_BLOCK) || PyModule_AddIntMacro(module, DELTA_TILE) ||
         PyModule_AddIntMacro(module, READ_UNIT) ||
         PyModule_AddStringConstant(module, "OPS", EACH_OP(AS_WORD)) ||
         PyModule_AddStringConstant(module, "ACTIVATIONS", EACH_ACTIVATION(AS_WORD)) ||
         PyModule_AddStringConstant(module, "QTYPES", EACH_QTYPE(AS_WORD))))
        Py_CLEAR(module);
    return module;
}
