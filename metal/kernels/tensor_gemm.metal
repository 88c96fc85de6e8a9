// y = x @ weights.T for many tokens and packed weights, on the tensor unit of an M5 or later.
//
// Grid    (THREADS for each TOKENS tokens, one for each 64 rows). A SIMD group takes 32 rows, and
//         one tile of 16 tokens, or two where TOKENS is 64.
// Method  The unit multiplies signed bytes into exact 32-bit sums, and so gives a group's integer
//         dot products for a tile, which the lanes then scale in the specification's order.
// Lanes   As in tensor_unit.metal, with the tokens on the left and the weights on the right.
// Rows    Line r + 8i of the weights is row 4r + i, so that a lane loads four adjacent rows. Its
//         sums then belong to rows 16 (p % 2) + p / 2 + 2n, for n from 0 to 7.
// Limits  Only macOS 26.2 and later can compile this file.
#include "operands.metal"
#include "tensor_unit.metal"

namespace bonsai {

// Which of a lane's two tokens its sum `i` belongs to, and which of its eight rows.
constexpr uint token_of_sum(uint i) {
    return i / 4 % 2;
}

constexpr uint row_of_sum(uint i) {
    return 2 * (i % 4) + i / 8;
}

// How far the total of sum `i` lies from the lane's first. Sums from 16 on are of its second tile.
constexpr uint total_of_sum(uint i) {
    return 64 * (i / 16 * 16 + 8 * token_of_sum(i % 16)) + 2 * row_of_sum(i % 16);
}

} // namespace bonsai

template <int QTYPE, int COLUMNS, int FORMAT, int TOKENS, int THREADS, int EPILOGUE, int OUT_FORMAT>
[[kernel]] void tensor_gemm(const device float *x, const constant int *x_shape,
                            const device uint32_t *words, const device float16_t *scales,
                            const constant int32_t &rows, const device float *residual,
                            device float *y,
                            uint3 threadgroup_position_in_grid [[threadgroup_position_in_grid]],
                            uint thread_index_in_threadgroup [[thread_index_in_threadgroup]]) {
    using namespace bonsai;
    constexpr uint GROUPS = COLUMNS / 32, BLOCK = block_groups(QTYPE),
                   EACH = operands_in_word(QTYPE);
    constexpr uint TILES = 4 * TOKENS / THREADS;
    threadgroup float totals[TOKENS * 64];
    uint tid = thread_index_in_threadgroup, lane = tid % 32;
    uint line = line_of(lane), place = place_of(lane);
    uint first_row = tid / 32 % 2 * 32, first_token = tid / 64 * TILES * 16 + line;
    Patch<TOKENS, 64, EPILOGUE> patch = {threadgroup_position_in_grid.x * TOKENS, uint(x_shape[0]),
                                         threadgroup_position_in_grid.y, uint(rows)};

    // The rows that this lane loads are not those that it scales, and whose totals it owns.
    Quad<QTYPE, COLUMNS> quad =
        quad_at<QTYPE, COLUMNS>(words, scales, row_of(patch, first_row + 4 * line));
    uint own_tile = first_row + 16 * (place % 2);
    const device half *own_scales =
        (const device half *)quad_at<QTYPE, COLUMNS>(words, scales, row_of(patch, own_tile))
            .scales +
        place / 2;
    threadgroup float *own_totals = totals + 64 * first_token + own_tile + place / 2;

    float sums[TILES * 16];
    uint starts[TILES * 2];
    UNROLL
    for (uint t = 0; t < TILES * 2; t++) starts[t] = token_of(patch, first_token + 8 * t) * GROUPS;
    UNROLL
    for (uint i = 0; i < TILES * 16; i++) own_totals[total_of_sum(i)] = sums[i] = 0.0f;

    NO_UNROLL
    for (uint first = 0; first < GROUPS; first += BLOCK) {
        // The lane has operands 2p and 2p + 1 of each group. In Q8_0 each is a word of its own, and
        // ternary weights keep their signs in a second word.
        uint4 low[BLOCK], high[BLOCK];
        UNROLL
        for (uint g = 0; g < BLOCK; g++) {
            low[g] = word_of(quad, first + g, 2 * place / EACH);
            high[g] = word_of(quad, first + g, QTYPE == TERNARY ? 1 : (2 * place + 1) / EACH);
        }
        float scale[8];
        UNROLL
        for (uint n = 0; n < 8; n++) scale[n] = float(own_scales[first / BLOCK * 16 + 2 * n]);

        UNROLL
        for (uint g = 0; g < BLOCK; g++) {
            uint2 weights[4];
            UNROLL
            for (uint n = 0; n < 8; n++) {
                uint r = n / 2, k = n % 2, word = QTYPE == INT8 && k == 1 ? high[g][r] : low[g][r];
                weights[r][k] = operand<QTYPE>(word, high[g][r], (2 * place + k) % EACH);
            }
            UNROLL
            for (uint tile = 0; tile < TILES; tile++) {
                uint2 values[2];
                float factors[2];
                UNROLL
                for (uint t = 0; t < 2; t++) {
                    const device Group<FORMAT> *group =
                        (const device Group<FORMAT> *)x + starts[2 * tile + t] + first + g;
                    values[t] = ((const device uint2 *)group)[place];
                    factors[t] = group->scale;
                }
                int dots[16];
                dot_products<2>(values, weights, dots);
                UNROLL
                for (uint i = 0; i < 16; i++)
                    sums[16 * tile + i] =
                        add_group<QTYPE>(sums[16 * tile + i], dots[i] + BIAS, scale[row_of_sum(i)],
                                         factors[token_of_sum(i)]);
            }
        }

        if ((first + BLOCK) % 8 == 0 || first + BLOCK == GROUPS) {
            UNROLL
            for (uint i = 0; i < TILES * 16; i++) {
                own_totals[total_of_sum(i)] += sums[i];
                sums[i] = 0.0f;
            }
        }
    }
    finish<THREADS, OUT_FORMAT>(patch, totals, tid, residual, y);
}
