// y = x @ weights.T for many tokens and packed weights, with int8 dot products and no matrix unit.
//
// Grid    (128 for each TOKENS tokens, one for each 64 rows). A thread takes four rows of every
//         eighth token.
// Method  The threadgroup stages its tokens' activations, one run of 256 columns at a time. Each
//         thread decodes a group of its rows once, and multiplies that with all of its tokens.
#include "operands.metal"

namespace bonsai {

// Eight groups of each token. Tokens lie side by side, so a SIMD group reads different banks.
template <int TOKENS> struct StagedRun {
    uint4 values[8][TOKENS][2];
    float factors[8][TOKENS];
};

// Stages `count` groups of each token, from group `first` on.
template <int COLUMNS, int TOKENS, int FORMAT, int EPILOGUE>
inline void stage_run(StagedRun<TOKENS> *run, const Patch<TOKENS, 64, EPILOGUE> &patch,
                      const Group<FORMAT> *x, uint first, uint count, uint tid) {
    uint g = tid / 2 % 8, part = tid % 2;
    if (g >= count) return;
    UNROLL
    for (uint n = 0; n < TOKENS; n += 8) {
        uint token = n + tid / 16;
        const Group<FORMAT> *group = x + token_of(patch, token) * (COLUMNS / 32) + first + g;
        const uint2 *values = (const uint2 *)group + 2 * part;
        run->values[g][token][part] = uint4(values[0], values[1]);
        if (part == 0) run->factors[g][token] = group->scale;
    }
}

// Decodes group `g` of four rows into eight operands for each row.
template <int QTYPE, int COLUMNS>
inline void decode_group(const Quad<QTYPE, COLUMNS> &quad, uint g, uint4 *operands) {
    constexpr uint BITS = bits(QTYPE), EACH = operands_in_word(QTYPE);
    uint4 words[BITS];
    UNROLL
    for (uint i = 0; i < BITS; i++) words[i] = word_of(quad, g, i);
    UNROLL
    for (uint i = 0; i < 32; i++) {
        uint k = i / 4, r = i % 4;
        operands[k][r] = operand<QTYPE>(words[k / EACH][r], words[BITS - 1][r], k % EACH);
    }
}

} // namespace bonsai

template <int QTYPE, int COLUMNS, int FORMAT, int TOKENS, int EPILOGUE, int OUT_FORMAT>
[[kernel]] void dp4a_gemm(const device float *x, const constant int *x_shape,
                          const device uint32_t *words, const device float16_t *scales,
                          const constant int32_t &rows, const device float *residual,
                          device float *y,
                          uint3 threadgroup_position_in_grid [[threadgroup_position_in_grid]],
                          uint thread_index_in_threadgroup [[thread_index_in_threadgroup]]) {
    using namespace bonsai;
    constexpr uint GROUPS = COLUMNS / 32, OWN = TOKENS / 8;
    static_assert(sizeof(StagedRun<TOKENS>) >= TOKENS * 64 * 4, "the totals reuse the stage");
    threadgroup float4 memory[sizeof(StagedRun<TOKENS>) / 16];
    StagedRun<TOKENS> *run = (StagedRun<TOKENS> *)memory;
    uint tid = thread_index_in_threadgroup, first_token = tid / 16;
    Patch<TOKENS, 64, EPILOGUE> patch = {threadgroup_position_in_grid.x * TOKENS, uint(x_shape[0]),
                                         threadgroup_position_in_grid.y, uint(rows)};
    Quad<QTYPE, COLUMNS> quad = quad_at<QTYPE, COLUMNS>(words, scales, row_of(patch, tid % 16 * 4));
    float4 totals[OWN] = {};

    NO_UNROLL
    for (uint first = 0; first < GROUPS; first += 8) {
        uint count = min(8u, GROUPS - first);
        stage_run<COLUMNS>(run, patch, (const Group<FORMAT> *)x, first, count, tid);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        float4 sums[OWN] = {};
        NO_UNROLL
        for (uint g = 0; g < count; g++) {
            uint4 operands[8];
            decode_group(quad, first + g, operands);
            float4 scale = scale_of(quad, first + g);
            UNROLL
            for (uint t = 0; t < OWN; t++) {
                const uint4 *values = run->values[g][first_token + 8 * t];
                float factor = run->factors[g][first_token + 8 * t];
                UNROLL
                for (uint r = 0; r < 4; r++) {
                    int dot = BIAS;
                    UNROLL
                    for (uint k = 0; k < 8; k++)
                        dot = dot4<false>(operands[k][r], values[k / 4][k % 4], dot);
                    sums[t][r] = add_group<QTYPE>(sums[t][r], dot, scale[r], factor);
                }
            }
        }
        UNROLL
        for (uint t = 0; t < OWN; t++) totals[t] += sums[t];
        threadgroup_barrier(mem_flags::mem_threadgroup);
    }

    UNROLL
    for (uint t = 0; t < OWN; t++) memory[16 * (first_token + 8 * t) + tid % 16] = totals[t];
    finish<128, OUT_FORMAT>(patch, (const float *)memory, tid, residual, y);
}
