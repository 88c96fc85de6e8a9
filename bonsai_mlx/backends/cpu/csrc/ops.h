// The contract between a recorded forward pass and the kernels that run it.
//
// A pass is a list of ops, and each op is a number of independent items. A kernel computes the
// range of items that it is given: it allocates nothing, starts no threads, and takes up to 400 kB
// of stack. No float sum is ever split between items or vector lanes, so neither threads nor
// vector width can change a bit.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    GROUP = 32,       // Activations that share a scale.
    RUN = 256,        // Columns that are summed before they join a row's total.
    PANEL = 64,       // Rows that are interleaved in memory. Rows of floats are padded to it.
    PAGE = 64,        // Positions in a KV page, which is also attention's block.
    SLICE = 512,      // Columns in one item of an elementwise op.
    MAX_HEAD = 256,   // The largest head size.
    MAX_QUERIES = 48, // Queries that share one pass over a page.
    MAX_BLOCK = 4096, // The widest Hadamard rotation that is fused into the quantizer.
    DELTA_HEAD = 128, // The size of a DeltaNet's keys and values.
    DELTA_TILE = 16,  // Columns of a recurrent state that are stored together.
    TAPS = 4,         // This and the next two are as in state.py.
    MAX_PENDING = 8,
    WINDOW = TAPS - 1 + MAX_PENDING,
    BATCH = 128,      // The most tokens that pass over a run of weights.
    TOGETHER = 4,     // Tokens that share each load of a weight.
    QUERY_BLOCK = 64, // An encoder's queries that share one pass over the pages.
    STRIP = 32,       // Tokens that a large step multiplies at once.
    STRIP_ITEM = 4,   // Panels in one item of that product.
    AHEAD = 8192,     // Bytes from a load of weights to its prefetch. Measured on Zen 4.
};

typedef uint16_t half;

#define AS_ENUMERATOR(name, ...) name,

#define EACH_QTYPE(X) X(BINARY, ) X(TERNARY, ) X(INT4, ) X(INT8, ) X(F16, ) X(BF16, ) X(F32, )
typedef enum { EACH_QTYPE(AS_ENUMERATOR) QTYPES } qtype;

#define EACH_ACTIVATION(X) X(IDENTITY, ) X(GELU_TANH, ) X(GELU_ERF, )
typedef enum { EACH_ACTIVATION(AS_ENUMERATOR) ACTIVATIONS } activation;

// A group of activations, quantized to int8.
typedef struct {
    int8_t values[GROUP];
    float scale;
    int32_t excess; // What a dot product gains because the weights' codes are not negative.
} group;

// A group's dot product plus BIAS is positive, and so is each of its eight parts plus BIAS / 8.
enum { BIAS = 8 * 512 };

// For each four activations of a group, their 16 signed sums plus BIAS / 8, as two 5-bit digits.
typedef struct {
    uint8_t digits[GROUP / 4][2][16];
} tables;

// The same group of every token in a strip: values[column][token_place(token)], and scales[token].
typedef struct {
    int16_t values[GROUP][STRIP];
    float scales[STRIP];
} strip_group;

// A quantized input starts with its tokens in strips: [strip][columns / 32] of strip groups. The
// rest are [run][token][8] of tables, and then the same of groups. A strip fits in the room of
// eight tokens, and no plan gives it fewer.
enum { QUANTIZED_RUN_BYTES = RUN / GROUP * (sizeof(tables) + sizeof(group)) };
_Static_assert(RUN / GROUP * sizeof(strip_group) <= STRIP / 4 * QUANTIZED_RUN_BYTES,
               "a strip must fit");

// An op is a line here: its name, its kernel in kernels/, and its descriptor's functions in ops.c.
// clang-format off
#define EACH_OP(X)                                                                    \
    X(EMBED,        embed,        blocks_fit,    embed_extents,    token_items)       \
    X(GIVEN,        take_given,   row_fits,      given_extents,    token_items)       \
    X(NORM,         norm,         row_fits,      norm_extents,     token_items)       \
    X(LAYER_NORM,   layer_norm,   row_fits,      layer_extents,    token_items)       \
    X(HADAMARD,     hadamard,     rotation_fits, hadamard_extents, slice_items)       \
    X(QUANTIZE,     quantize,     groups_fit,    quantize_extents, quantize_items)    \
    X(MATMUL,       matmul,       blocks_fit,    matmul_extents,   matmul_items)      \
    X(RUNS,         dense_runs,   runs_fit,      runs_extents,     runs_items)        \
    X(ADD_RUNS,     add_runs,     runs_fit,      add_runs_extents, token_items)       \
    X(SWIGLU,       swiglu,       row_fits,      swiglu_extents,   swiglu_items)      \
    X(ROPE,         rope,         rope_fits,     rope_extents,     rope_items)        \
    X(SPLIT_ATTEND, split_attend, heads_fit,     split_extents,    split_items)       \
    X(ATTEND,       attend,       heads_fit,     attend_extents,   attend_items)      \
    X(SPLIT_HEADS,  split_heads,  encoder_fits,  heads_extents,    token_items)       \
    X(FULL_ATTEND,  full_attend,  encoder_fits,  full_extents,     full_items)        \
    X(CONVOLVE,     convolve,     delta_fits,    convolve_extents, convolve_items)    \
    X(DELTA_RULE,   delta_rule,   delta_fits,    delta_extents,    delta_items)       \
    X(SOFTMAX,      softmax_rows, scores_fit,    softmax_extents,  token_items)       \
    X(SELECT,       select_rows,  row_fits,      select_extents,   select_items)
// clang-format on

typedef enum { EACH_OP(AS_ENUMERATOR) OP_TYPES } op_type;

// A recorded operation. `input` and `output` hold a row for each token. ops.c says what the other
// buffers mean for each type of op.
typedef struct {
    op_type type;
    qtype qtype;
    size_t rows, columns;
    size_t heads, kv_heads; // In a DeltaNet, its value heads and its key heads.
    size_t head_dim;
    size_t layer;      // The layer's part of a page or of a slot.
    size_t rope_dims;  // How many of a head's first values get RoPE.
    size_t block;      // The size of a Hadamard rotation's block, or 0.
    size_t kv_bits;    // The KV cache's precision: 16, 8 or 4.
    int gated, cyclic; // As in AttentionSpec and DeltaSpec.
    activation activation;
    float epsilon;
    const void *input, *weights, *extra, *constants;
    void *output;
} op;

// One sequence's tokens in a step, as a DeltaNet sees them. See Span in step.py.
typedef struct {
    int32_t first, count; // Among the step's tokens.
    int32_t first_row;    // Among the step's tokens with each span's replayed ones before its own.
    int32_t replayed, pending, fresh;
} span;

// The ways to multiply 1-bit or ternary weights by tokens that are not in strips.
typedef enum { LOOKUPS, SHARED_LOOKUPS, DOTS, METHODS } method;

// How a step's tokens are multiplied: the first in strips, and the rest by one method.
typedef struct {
    size_t in_strips;
    method method;
} plan;

// What changes from one run of a pass to the next. A page is [layer][KV head][keys and values];
// see kernels/attention/cache.h.
typedef struct {
    size_t tokens; // Becomes `output_count` once SELECT has run.
    size_t output_count;
    size_t threads;
    size_t longest; // The most pages that any token sees.
    plan plan;      // For the op that is running.
    const int32_t *ids, *positions, *outputs;
    const int32_t *first_pages; // For each token, where its sequence starts in `pages`.
    const float *rope_table;    // [token][cosines, sines][rope_dims / 2]
    uint8_t *const *pages;
    const float *given; // [token][columns]
    size_t span_count;
    const span *spans;
    float *const *slots; // One for each span; see kernels/deltanet/delta.h.
} step;

// Bytes that an op touches in each buffer, page and slot, for up to `tokens` tokens.
typedef struct {
    size_t input, weights, extra, constants, output, page, slot;
    size_t rope_table, given; // For each token of the step.
} extents;

// What a type of op accepts, which bytes it touches, and how many items it has.
typedef struct {
    bool (*is_valid)(const op *);
    extents (*extents)(const op *, size_t tokens);
    size_t (*items)(const op *, const step *);
} descriptor;

extern const descriptor descriptors[OP_TYPES];

bool op_is_valid(const op *); // Call this before any other function on the op.

// A matrix as a file has it: each row is `columns / block_columns(qtype)` blocks.
typedef struct {
    qtype qtype;
    size_t rows, columns;
    const uint8_t *codes, *scales;
    ptrdiff_t code_strides[2], scale_strides[2];
    uint8_t *panels;
} packing;

// The kernels as compiled for one instruction set.
typedef struct {
    const char *name;
    void (*pack)(const packing *, size_t begin, size_t end); // An item is a panel.
    void (*kernels[OP_TYPES])(const op *, const step *, size_t begin, size_t end);
} tier;

#if defined(__x86_64__) && defined(__linux__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define CAN_BUILD_AMX
#endif

// Lists the tiers that this processor can run, fastest first, and ends the list with NULL.
enum { MAX_TIERS = 6 };
void supported_tiers(const tier *tiers[MAX_TIERS]);

static inline size_t min_size(size_t a, size_t b) {
    return a < b ? a : b;
}
static inline size_t max_size(size_t a, size_t b) {
    return a > b ? a : b;
}
static inline size_t ceil_div(size_t a, size_t b) {
    return (a + b - 1) / b;
}
static inline size_t padded(size_t width) {
    return ceil_div(width, PANEL) * PANEL;
}

static inline bool is_dense(qtype qt) {
    return qt >= F16;
}
static inline size_t block_columns(qtype qt) {
    return is_dense(qt) ? 1 : qt <= TERNARY ? 128 : GROUP;
}

static inline size_t code_bytes(qtype qt) {
    return qt == F32 ? 4 : is_dense(qt) ? 2 : qt == BINARY || qt == INT4 ? 16 : 32;
}

// A panel is a series of blocks. Each has its rows' scales, unless it is dense, then their codes.
static inline size_t block_bytes(qtype qt) {
    return PANEL * (code_bytes(qt) + (is_dense(qt) ? 0 : sizeof(half)));
}

static inline size_t panel_bytes(qtype qt, size_t columns) {
    return columns / block_columns(qt) * block_bytes(qt);
}

static inline bool has_integer_attention(const op *o) {
    return o->kv_bits < 16;
}

// Bytes that one KV head of one layer takes in a page.
static inline size_t head_bytes(const op *o) {
    size_t scale = has_integer_attention(o) ? sizeof(float) : 0;
    return 2 * PAGE * (o->head_dim * o->kv_bits / 8 + scale);
}

// An encoder's page is [head][keys, values][PAGE][head_dim], in floats. This is one head's part.
static inline size_t encoder_head_floats(const op *o) {
    return 2 * PAGE * o->head_dim;
}

// Queries, with their gates if they have any, then keys and values.
static inline size_t qkv_width(const op *o) {
    return ((o->gated ? 2 : 1) * o->heads + 2 * o->kv_heads) * o->head_dim;
}

// A DeltaNet's queries, keys and values.
static inline size_t channels(const op *o) {
    return (2 * o->kv_heads + o->heads) * DELTA_HEAD;
}
// The channels, then two gates for each value head.
static inline size_t window_width(const op *o) {
    return channels(o) + 2 * o->heads;
}
static inline size_t qkvz_width(const op *o) {
    return channels(o) + o->heads * DELTA_HEAD;
}
static inline size_t part_floats(const op *o) {
    return o->heads * DELTA_HEAD * DELTA_HEAD + WINDOW * window_width(o);
}

// Columns in one item of an op that may rotate them.
static inline size_t slice_width(const op *o) {
    return max_size(o->block, SLICE);
}

static inline bool has_plans(const op *o) {
    return (o->type == QUANTIZE || o->type == MATMUL) && o->qtype <= TERNARY;
}

static inline size_t strips(const step *s) {
    return ceil_div(s->plan.in_strips, STRIP);
}

static inline size_t loose_tokens(const step *s) {
    return s->tokens - s->plan.in_strips;
}

// Kernels like panels in pairs, so those are kept together if there are plenty.
static inline size_t panels_per_item(const op *o, const step *s) {
    return o->rows >= 4 * PANEL * s->threads ? 2 : 1;
}

// Tokens in one item of a product without strips. Tokens are split only if there are too few
// panels to share.
static inline size_t tokens_per_item(const op *o, const step *s) {
    size_t tokens = BATCH, panels = ceil_div(o->rows, PANEL);
    while (tokens > TOGETHER && panels * ceil_div(s->tokens, tokens) < s->threads) tokens /= 2;
    return tokens;
}

// The number of attention's items, if each had this many queries of one KV head.
static inline size_t query_groups(const op *o, const step *s, size_t queries) {
    return o->kv_heads * ceil_div(s->tokens * o->heads / o->kv_heads, queries);
}

// How many of a sequence's first pages SPLIT_ATTEND takes: 0 if ATTEND alone fills the threads.
static inline size_t split_pages(const op *o, const step *s) {
    size_t groups = query_groups(o, s, MAX_QUERIES);
    if (groups % s->threads == 0 || groups >= 4 * s->threads || s->longest < 4) return 0;
    return min_size(s->longest, o->rows / (s->tokens * o->heads));
}

// The most queries that still leave every thread some work. Fewer would read each page more often.
static inline size_t queries_per_item(const op *o, const step *s) {
    size_t queries = MAX_QUERIES;
    while (queries > 1 && query_groups(o, s, queries) < s->threads) queries /= 2;
    return queries;
}

// A query's softmax over one page: its weighted values, then its peak and its sum of weights.
static inline size_t partial_floats(const op *o) {
    return o->head_dim + 16;
}
