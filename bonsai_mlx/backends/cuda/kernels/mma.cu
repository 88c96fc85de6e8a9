// y = x @ weights.T for many tokens and packed weights, on the int8 tensor cores.
//
// Grid    (128 for each TOKENS tokens, one for each 64 rows). Each warp takes 16 rows, or with 64
//         tokens 32 rows and half of the tokens.
// Method  One instruction gives a group's integer dot products for 16 rows and 8 tokens, and eight
//         fmas then scale them, so the floats set the pace. Four groups are copied to shared memory
//         while the four before them are multiplied.
// Lanes   Lane 4g + t has rows 2g and 2g + 1 of a tile, and operands 2t and 2t + 1 of a group.
#include "operands.metal"

namespace bonsai {

template <int QTYPE, int TOKENS> struct Stage {
    uint4 words[4][4][bits(QTYPE)][4];           // [tile][group][word][quad]
    uint4 scales[4][4 / block_groups(QTYPE)][2]; // [tile][block][8 rows]
    uint2 values[4][TOKENS + 1][4];              // The spare token keeps groups in different banks.
    float factors[4][TOKENS];
};

// Starts to copy groups `first` to `first + 3`, or as many as there are.
template <int COLUMNS, int QTYPE, int TOKENS, int FORMAT, int EPILOGUE>
inline void fetch(Stage<QTYPE, TOKENS> *stage, const Patch<TOKENS, 64, EPILOGUE> &patch,
                  const Group<FORMAT> *x, const uint *words, const half *scales, uint first,
                  uint tid) {
    constexpr uint GROUPS = COLUMNS / 32, BLOCK = block_groups(QTYPE), EACH = 4 * bits(QTYPE);
    uint count = GROUPS % 4 == 0 ? 4 : min(4u, GROUPS - first), tile = tid / 32, lane = tid % 32;
    Quad<QTYPE, COLUMNS> quad = quad_at<QTYPE, COLUMNS>(words, scales, row_of(patch, 16 * tile));
    UNROLL
    for (uint i = 0; i < 4 * EACH; i += 32)
        if (i + lane < count * EACH)
            ptx::start_copy((uint4 *)stage->words[tile] + i + lane,
                            quad.words + first * EACH + i + lane);
    if (lane < count / BLOCK * 2)
        ptx::start_copy((uint4 *)stage->scales[tile] + lane,
                        (const uint4 *)quad.scales + first / BLOCK * 2 + lane);
    uint g = tid / 4 % 4, part = tid % 4;
    UNROLL
    for (uint n = 0; n < TOKENS; n += 8) {
        if (g >= count) continue;
        uint token = n + tid / 16;
        const Group<FORMAT> *group = x + token_of(patch, token) * GROUPS + first + g;
        ptx::start_copy(&stage->values[g][token][part], (const uint2 *)group + part);
        if (part == 0) ptx::start_copy(&stage->factors[g][token], &group->scale);
    }
}

} // namespace bonsai

template <int QTYPE, int COLUMNS, int FORMAT, int TOKENS, int EPILOGUE, int OUT_FORMAT>
[[kernel]] void mma(const device float *x, const constant int *x_shape,
                    const device uint32_t *words, const device float16_t *scales,
                    const constant int32_t &rows, const device float *residual, device float *y,
                    uint3 threadgroup_position_in_grid [[threadgroup_position_in_grid]],
                    uint thread_index_in_threadgroup [[thread_index_in_threadgroup]]) {
    using namespace bonsai;
    constexpr uint GROUPS = COLUMNS / 32, EACH = operands_in_word(QTYPE);
    constexpr uint TILES = TOKENS == 64 ? 2 : 1, DOWN = TOKENS / 8 / TILES;
    static_assert(2 * sizeof(Stage<QTYPE, TOKENS>) >= TOKENS * 64 * 4,
                  "the totals reuse the stages");
    threadgroup uint4 memory[2 * sizeof(Stage<QTYPE, TOKENS>) / 16];
    Stage<QTYPE, TOKENS> *stages = (Stage<QTYPE, TOKENS> *)memory;
    uint tid = thread_index_in_threadgroup, line = tid % 32 / 4, place = tid % 4;
    uint first_tile = tid / 32 * TILES % 4, first_token = tid / 32 * TILES / 4 * 32;
    Patch<TOKENS, 64, EPILOGUE> patch = {threadgroup_position_in_grid.x * TOKENS, uint(x_shape[0]),
                                         threadgroup_position_in_grid.y, uint(rows)};
    float sums[TILES * DOWN * 4] = {}, totals[TILES * DOWN * 4] = {};

    fetch<COLUMNS>(stages, patch, (const Group<FORMAT> *)x, words, scales, 0, tid);
    NO_UNROLL
    for (uint first = 0; first < GROUPS; first += 4) {
        ptx::finish_copies();
        threadgroup_barrier(mem_flags::mem_threadgroup);
        const Stage<QTYPE, TOKENS> *stage = stages + first / 4 % 2;
        if (first + 4 < GROUPS)
            fetch<COLUMNS>(stages + (first / 4 + 1) % 2, patch, (const Group<FORMAT> *)x, words,
                           scales, first + 4, tid);
        UNROLL
        for (uint g = 0; g < 4; g++) {
            if (GROUPS % 4 != 0 && first + g >= GROUPS) continue;
            uint a[TILES][4];
            float2 scale[TILES];
            UNROLL
            for (uint m = 0; m < TILES; m++) {
                const uint2 *own = (const uint2 *)stage->words[first_tile + m][g] + line;
                uint2 negative = own[8 * (bits(QTYPE) - 1)];
                UNROLL
                for (uint k = 0; k < 2; k++) {
                    uint2 word = own[8 * ((2 * place + k) / EACH)];
                    a[m][2 * k] = operand<QTYPE>(word[0], negative[0], (2 * place + k) % EACH);
                    a[m][2 * k + 1] = operand<QTYPE>(word[1], negative[1], (2 * place + k) % EACH);
                }
                uint two =
                    ((const uint *)stage->scales[first_tile + m][g / block_groups(QTYPE)])[line];
                scale[m] = float2(field<F16>(two, 0), field<F16>(two, 1));
            }
            UNROLL
            for (uint d = 0; d < DOWN; d++) {
                uint2 b = stage->values[g][first_token + 8 * d + line][place];
                float2 factor =
                    ((const float2 *)stage->factors[g])[first_token / 2 + 4 * d + place];
                UNROLL
                for (uint m = 0; m < TILES; m++) {
                    int dots[4] = {BIAS, BIAS, BIAS, BIAS};
                    ptx::mma(dots, a[m], b.at);
                    float *own = sums + (m * DOWN + d) * 4;
                    UNROLL
                    for (uint i = 0; i < 4; i++)
                        own[i] = add_group<QTYPE>(own[i], dots[i], scale[m][i / 2], factor[i % 2]);
                }
            }
        }
        if (first % 8 == 4 || first + 4 >= GROUPS) {
            UNROLL
            for (uint i = 0; i < TILES * DOWN * 4; i++) {
                totals[i] += sums[i];
                sums[i] = 0.0f;
            }
        }
    }

    threadgroup_barrier(mem_flags::mem_threadgroup);
    UNROLL
    for (uint i = 0; i < TILES * DOWN * 4; i++) {
        uint token = first_token + i / 4 % DOWN * 8 + 2 * place + i % 2;
        uint row = 16 * (first_tile + i / 4 / DOWN) + 2 * line + i / 2 % 2;
        ((float *)memory)[64 * token + row] = totals[i];
    }
    finish<128, OUT_FORMAT>(patch, (const float *)memory, tid, residual, y);
}
