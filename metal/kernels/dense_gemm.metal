// y = x @ weights.T for many tokens and dense weights.
//
// Grid    (128 for each TOKENS tokens, one for each 64 rows). TOKENS is 64, which is untuned.
// Method  As in float_tiles.metal, with the tokens on the left. The weights become floats as they
//         are staged. A thread's sums join its totals at the end of each run of 256 columns.
#include "float_tiles.metal"
#include "matrix.metal"

namespace bonsai {

// Stages the four columns from `column` on, for each of a quad's rows.
template <int QTYPE, int COLUMNS>
inline void stage_quad(const thread Quad<QTYPE, COLUMNS> &quad, uint column,
                       threadgroup float4 *stage) {
    constexpr uint FIELDS = fields(QTYPE);
    uint4 words[4 / FIELDS];
    UNROLL
    for (uint i = 0; i < 4 / FIELDS; i++) words[i] = word_of(quad, 0, column / FIELDS + i);
    UNROLL
    for (uint r = 0; r < 4; r++) {
        float4 four;
        UNROLL
        for (uint i = 0; i < 4; i++) four[i] = field<QTYPE>(words[i / FIELDS][r], i % FIELDS);
        stage[r] = four;
    }
}

} // namespace bonsai

template <int QTYPE, int COLUMNS, int TOKENS, int EPILOGUE, int OUT_FORMAT>
[[kernel]] void dense_gemm(const device float *x, const constant int *x_shape,
                           const device uint32_t *words, const device float16_t *scales,
                           const constant int32_t &rows, const device float *residual,
                           device float *y,
                           uint3 threadgroup_position_in_grid [[threadgroup_position_in_grid]],
                           uint thread_index_in_threadgroup [[thread_index_in_threadgroup]]) {
    using namespace bonsai;
    constexpr uint GROUPS = COLUMNS / 32, DOWN = TOKENS / 16;
    threadgroup float4 stage[8 * (TOKENS + 64)]; // In the end it holds the totals.
    threadgroup float4 *weights = stage + 8 * TOKENS;
    uint tid = thread_index_in_threadgroup;
    Patch<TOKENS, 64, EPILOGUE> patch = {threadgroup_position_in_grid.x * TOKENS, uint(x_shape[0]),
                                         threadgroup_position_in_grid.y, uint(rows)};
    FloatRows tokens = {(const device float4 *)x, COLUMNS / 4, patch.first_token, patch.tokens - 1};
    Quad<QTYPE, COLUMNS> quad = quad_at<QTYPE, COLUMNS>(words, scales, row_of(patch, tid % 16 * 4));

    float sums[DOWN * 8], totals[DOWN * 8];
    UNROLL
    for (uint i = 0; i < DOWN * 8; i++) totals[i] = sums[i] = 0.0f;

    NO_UNROLL
    for (uint g = 0; g < GROUPS; g++) {
        stage_rows<TOKENS>(tokens, 8 * g, 8, tid, stage);
        stage_quad(quad, 32 * g + tid / 16 * 4, weights + 4 * tid);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        extend_chains<DOWN, 8>(stage, weights, 8, tid, sums);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        if (g % 8 == 7 || g == GROUPS - 1) {
            UNROLL
            for (uint i = 0; i < DOWN * 8; i++) {
                totals[i] += sums[i];
                sums[i] = 0.0f;
            }
        }
    }

    UNROLL
    for (uint i = 0; i < DOWN * 8; i++)
        ((threadgroup float *)stage)[64 * (i / 8 * 16 + tid / 8) + i % 8 * 8 + tid % 8] = totals[i];
    finish<128, OUT_FORMAT>(patch, (const threadgroup float *)stage, tid, residual, y);
}
