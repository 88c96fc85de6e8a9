// What each op of ops.h accepts, which bytes it touches, and how many items it has.
#include "ops.h"

// Small enough that no product of sizes below can overflow.
enum { MAX_WIDTH = 1 << 25, MAX_COUNT = 1 << 12 };

static bool row_fits(const op *o) {
    return o->rows <= MAX_WIDTH && o->columns && o->columns <= MAX_WIDTH && o->columns % 16 == 0;
}

static bool scores_fit(const op *o) {
    return o->columns && o->columns <= MAX_WIDTH;
}

static bool rotation_fits(const op *o) {
    return row_fits(o) && o->block && !(o->block & (o->block - 1)) && o->columns % o->block == 0;
}

static bool groups_fit(const op *o) {
    return row_fits(o) && o->columns % GROUP == 0 &&
           (!o->block || (rotation_fits(o) && o->block <= MAX_BLOCK));
}

static bool blocks_fit(const op *o) {
    return row_fits(o) && o->columns % block_columns(o->qtype) == 0;
}

static bool runs_fit(const op *o) {
    return row_fits(o) && is_dense(o->qtype) && o->rows <= MAX_COUNT;
}

static bool heads_fit(const op *o) {
    return (o->kv_bits == 16 || ((o->kv_bits == 8 || o->kv_bits == 4) && o->head_dim % 32 == 0)) &&
           o->kv_heads && o->heads && o->heads <= MAX_COUNT && o->heads % o->kv_heads == 0 &&
           o->head_dim && o->head_dim <= MAX_HEAD && o->head_dim % 16 == 0 &&
           o->layer < MAX_COUNT && o->rows <= MAX_WIDTH;
}

static bool rope_fits(const op *o) {
    return heads_fit(o) && !o->weights == !o->extra && o->rope_dims <= o->head_dim &&
           o->rope_dims % 2 == 0;
}

static bool encoder_fits(const op *o) {
    return o->heads && o->heads <= MAX_COUNT && o->head_dim && o->head_dim <= MAX_HEAD &&
           o->head_dim % 2 == 0 && o->rope_dims <= o->head_dim && o->rope_dims % 2 == 0;
}

static bool delta_fits(const op *o) {
    return o->kv_heads && o->heads && o->heads <= MAX_COUNT && o->heads % o->kv_heads == 0 &&
           o->layer < MAX_COUNT;
}

static size_t float_rows(size_t width, size_t tokens) {
    return padded(width) * tokens * sizeof(float);
}

static size_t group_rows(const op *o, size_t tokens) {
    return ceil_div(o->columns, RUN) * tokens * QUANTIZED_RUN_BYTES;
}

static size_t panels(const op *o) {
    return ceil_div(o->rows, PANEL) * panel_bytes(o->qtype, o->columns);
}

// Looks up each token's row in the panels of `weights`.
static extents embed_extents(const op *o, size_t tokens) {
    return (extents){.weights = panels(o), .output = float_rows(o->columns, tokens)};
}

// The rows that the host put in the step.
static extents given_extents(const op *o, size_t tokens) {
    return (extents){.given = o->columns * sizeof(float), .output = float_rows(o->columns, tokens)};
}

// RMSNorm, with `weights` as its gain.
static extents norm_extents(const op *o, size_t tokens) {
    size_t floats = float_rows(o->columns, tokens);
    return (extents){.input = floats, .weights = o->columns * sizeof(float), .output = floats};
}

// LayerNorm, with `weights` as its gain and `constants` as its bias.
static extents layer_extents(const op *o, size_t tokens) {
    extents e = norm_extents(o, tokens);
    e.constants = e.weights;
    return e;
}

static size_t token_items(const op *o, const step *s) {
    return s->tokens;
}

// Each block's Walsh-Hadamard transform, with any signs of `weights` before and of `extra` after.
static extents hadamard_extents(const op *o, size_t tokens) {
    size_t floats = float_rows(o->columns, tokens), signs = o->columns * sizeof(float);
    return (extents){floats, o->weights ? signs : 0, o->extra ? signs : 0, .output = floats};
}

static size_t slice_items(const op *o, const step *s) {
    return s->tokens * ceil_div(o->columns, slice_width(o));
}

// Floats to groups, laid out for a product with weights of `qtype`. With a block, they are rotated
// first, and `weights` has the signs.
static extents quantize_extents(const op *o, size_t tokens) {
    return (extents){float_rows(o->columns, tokens), o->block ? o->columns * sizeof(float) : 0,
                     .output = group_rows(o, tokens)};
}

static size_t quantize_items(const op *o, const step *s) {
    return (strips(s) + loose_tokens(s)) * ceil_div(o->columns, slice_width(o));
}

// input @ weights.T. If `constants` has a bias, that is added and the activation follows. Any
// `extra` is added last. A dense matrix takes floats, and others groups.
static extents matmul_extents(const op *o, size_t tokens) {
    size_t input = is_dense(o->qtype) ? float_rows(o->columns, tokens) : group_rows(o, tokens);
    size_t rows = float_rows(o->rows, tokens);
    size_t bias = o->constants ? float_rows(o->rows, 1) : 0;
    return (extents){input, panels(o), o->extra ? rows : 0, bias, .output = rows};
}

static size_t matmul_items(const op *o, const step *s) {
    if (strips(s)) return strips(s) * ceil_div(o->rows, STRIP_ITEM * PANEL);
    return ceil_div(s->tokens, tokens_per_item(o, s)) *
           ceil_div(o->rows, panels_per_item(o, s) * PANEL);
}

// A dense product with too few rows to share among threads is shared out by its runs of columns.
// This gives each run's sums, [token][run], and ADD_RUNS finishes it as MATMUL would.
static extents runs_extents(const op *o, size_t tokens) {
    return (extents){float_rows(o->columns, tokens), panels(o),
                     .output = float_rows(o->rows, tokens * ceil_div(o->columns, RUN))};
}

static size_t runs_items(const op *o, const step *s) {
    return s->tokens ? ceil_div(o->rows, PANEL) * ceil_div(o->columns, RUN) : 0;
}

static extents add_runs_extents(const op *o, size_t tokens) {
    size_t rows = float_rows(o->rows, tokens);
    return (extents){rows * ceil_div(o->columns, RUN), .extra = o->extra ? rows : 0,
                     .output = rows};
}

// silu(gate) * up, which lie side by side in the input.
static extents swiglu_extents(const op *o, size_t tokens) {
    return (extents){float_rows(2 * o->columns, tokens), .output = float_rows(o->columns, tokens)};
}

static size_t swiglu_items(const op *o, const step *s) {
    return s->tokens * ceil_div(o->columns, SLICE);
}

static size_t partial_bytes(const op *o) {
    return o->rows * partial_floats(o) * sizeof(float);
}

// Split attention: each query's softmax over each page by itself, [token][head][page]. There is
// room for `rows` of these partial results. In integer attention, this op and the next two have the
// signs of the heads' rotation in `constants`.
static extents split_extents(const op *o, size_t tokens) {
    return (extents){float_rows(o->heads * o->head_dim, tokens),
                     .constants = has_integer_attention(o) ? o->head_dim * sizeof(float) : 0,
                     .output = partial_bytes(o),
                     .page = (o->layer + 1) * o->kv_heads * head_bytes(o)};
}

static size_t split_items(const op *o, const step *s) {
    return query_groups(o, s, MAX_QUERIES) * split_pages(o, s);
}

// Causal attention of the queries over their pages. The partial results of SPLIT_ATTEND, in
// `weights`, are merged first. Any gates are in `extra`, which is ROPE's input.
static extents attend_extents(const op *o, size_t tokens) {
    extents e = split_extents(o, tokens);
    e.weights = e.output;
    e.extra = o->gated ? float_rows(qkv_width(o), tokens) : 0;
    e.output = e.input;
    return e;
}

static size_t attend_items(const op *o, const step *s) {
    return query_groups(o, s, queries_per_item(o, s));
}

// Normalizes q and k if `weights` and `extra` have gains for them, and applies RoPE. Stores k and v
// in their page, and outputs the queries.
static extents rope_extents(const op *o, size_t tokens) {
    extents e = attend_extents(o, tokens);
    e.input = float_rows(qkv_width(o), tokens);
    e.rope_table = o->rope_dims * sizeof(float);
    e.weights = e.extra = o->weights ? o->head_dim * sizeof(float) : 0;
    return e;
}

static size_t rope_items(const op *o, const step *s) {
    return o->kv_heads * s->tokens;
}

// An encoder's attention. Every query sees the same keys: those that the first token would see in
// causal attention.
static extents full_extents(const op *o, size_t tokens) {
    size_t floats = float_rows(o->heads * o->head_dim, tokens);
    return (extents){floats, .output = floats,
                     .page = o->heads * encoder_head_floats(o) * sizeof(float)};
}

static size_t full_items(const op *o, const step *s) {
    return o->heads * ceil_div(s->tokens, QUERY_BLOCK);
}

// An encoder's ROPE, whose table is in `extra`. Stores k and v in their page without rounding them,
// and outputs the queries.
static extents heads_extents(const op *o, size_t tokens) {
    extents e = full_extents(o, tokens);
    e.input = float_rows(3 * o->heads * o->head_dim, tokens);
    e.extra = float_rows(o->rope_dims, tokens);
    return e;
}

static size_t mixed_rows(const op *o, size_t tokens) {
    return float_rows(window_width(o), tokens * (1 + MAX_PENDING));
}

static size_t slot_bytes(const op *o) {
    return (o->layer + 1) * part_floats(o) * sizeof(float);
}

// A DeltaNet's first half. Takes qkvz, the taps in `weights`, the gates in `extra`, and the
// rates and then the biases in `constants`. Advances each slot's window, and outputs a row for
// each token, replayed or new: queries, keys, values, and each head's decay and then its beta.
static extents convolve_extents(const op *o, size_t tokens) {
    return (extents){float_rows(qkvz_width(o), tokens),
                     TAPS * channels(o) * sizeof(float),
                     float_rows(2 * o->heads, tokens),
                     2 * o->heads * sizeof(float),
                     mixed_rows(o, tokens),
                     .slot = slot_bytes(o)};
}

static size_t convolve_items(const op *o, const step *s) {
    return s->span_count * (channels(o) / DELTA_HEAD + 1);
}

// A DeltaNet's second half: the delta rule on those rows, a norm whose gain is `weights`, and the
// gate z of qkvz, which is in `extra`.
static extents delta_extents(const op *o, size_t tokens) {
    return (extents){mixed_rows(o, tokens), DELTA_HEAD * sizeof(float),
                     float_rows(qkvz_width(o), tokens),
                     .output = float_rows(o->heads * DELTA_HEAD, tokens), .slot = slot_bytes(o)};
}

static size_t delta_items(const op *o, const step *s) {
    return s->span_count * o->heads;
}

// Softmax of each row, over as many columns as its uint32 in `extra` says, or else over all.
static extents softmax_extents(const op *o, size_t tokens) {
    size_t floats = float_rows(o->columns, tokens);
    return (extents){floats, .extra = o->extra ? tokens * sizeof(uint32_t) : 0, .output = floats};
}

// Keeps the rows of the step's outputs.
static extents select_extents(const op *o, size_t tokens) {
    return (extents){float_rows(o->columns, tokens), .output = float_rows(o->columns, tokens)};
}

static size_t select_items(const op *o, const step *s) {
    return s->output_count;
}

#define DESCRIBE(name, kernel, is_valid, extents, items) {is_valid, extents, items},
const descriptor descriptors[OP_TYPES] = {EACH_OP(DESCRIBE)};

bool op_is_valid(const op *o) {
    return (unsigned)o->type < OP_TYPES && (unsigned)o->qtype < QTYPES &&
           (unsigned)o->activation < ACTIVATIONS && descriptors[o->type].is_valid(o);
}
