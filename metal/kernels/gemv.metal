// y = x @ weights.T for a few tokens, straight from the weights of matrix.metal.
//
// Grid    (THREADS for each TOKENS tokens, one for each HEIGHT rows). A thread takes four rows of
//         one run of 256 columns, for all TOKENS at once. Then the runs are added in order.
// Method  The FORMAT of x selects an `add_run`. Apple's GPUs have no int8 dot product, so PLANES
//         counts bits, for 1-bit and ternary weights. HALVES multiplies, and FLOATS is for dense
//         weights.
#include "matrix.metal"

namespace bonsai {

// Adds COUNT columns of four rows, held in `words`, times each token's values from `offset` on.
template <int QTYPE, int TOKENS, int COUNT, typename Four, int FORMAT>
inline void multiply(const thread uint4 *words, const device Group<FORMAT> *x,
                     const thread uint *starts, uint offset, thread float4 *sums) {
    UNROLL
    for (uint first = 0; first < COUNT; first += 4) {
        Four values[TOKENS];
        UNROLL
        for (uint t = 0; t < TOKENS; t++)
            values[t] = *(const device Four *)(x[starts[t]].values + offset + first);
        UNROLL
        for (uint n = 0; n < 16; n++) {
            uint i = first + n / 4, r = n % 4;
            float weight = field<QTYPE>(words[i / fields(QTYPE)][r], i % fields(QTYPE),
                                        words[QTYPE == TERNARY ? 1 : 0][r]);
            UNROLL
            for (uint t = 0; t < TOKENS; t++)
                sums[t][r] = fma(weight, float(values[t][i % 4]), sums[t][r]);
        }
    }
}

// Returns a row's integer dot product with a group, from one popcount for each bit plane.
template <int QTYPE>
inline uint count_bits(uint first, uint negative, const thread uint *planes, int sum_of_all) {
    uint sum = 0;
    UNROLL
    for (uint n = 0; n < 8; n++) {
        uint count = popcount((QTYPE == BINARY ? planes[7 - n] : planes[7 - n] ^ negative) & first);
        sum = n == 0 ? sum - count : sum + sum + count;
    }
    // 1-bit: twice the sum where set, less the sum of all. Ternary: -q is ~q + 1.
    return QTYPE == BINARY ? sum + sum - uint(sum_of_all) : sum + popcount(negative);
}

// Each `add_run` adds groups `begin` to `end` to the sums. `starts` has each token's first Group.
template <int TOKENS, int QTYPE, int COLUMNS>
inline void add_run(const thread Quad<QTYPE, COLUMNS> &quad, const device Group<PLANES> *x,
                    const thread uint *starts, uint begin, uint end, thread float4 *sums) {
    // The fewer the tokens, the less arithmetic there is to hide a load, so the more come at once.
    constexpr uint BITS = bits(QTYPE), AHEAD = TOKENS < 4 ? 4 / TOKENS : 1;
    NO_UNROLL
    for (uint g = begin; g < end; g += AHEAD) {
        uint4 words[AHEAD * BITS];
        UNROLL
        for (uint i = 0; i < AHEAD * BITS; i++) words[i] = word_of(quad, g, i);
        float4 scale = scale_of(quad, g);
        UNROLL
        for (uint n = 0; n < AHEAD * TOKENS; n++) {
            uint a = n / TOKENS, t = n % TOKENS, planes[8];
            if (is_repeat<TOKENS>(starts, t)) continue;
            const device Group<PLANES> *group = x + starts[t] + g + a;
            UNROLL
            for (uint p = 0; p < 8; p++) planes[p] = ((const device uint2 *)group)[p / 2][p % 2];
            float factor = group->scale;
            int sum = group->sum;
            UNROLL
            for (uint r = 0; r < 4; r++) {
                uint dot = count_bits<QTYPE>(words[a * BITS][r], words[a * BITS + BITS - 1][r],
                                             planes, sum);
                // These bits are the float 12582912 + dot: the fma is exact, and spares a
                // conversion.
                float biased = as_type<float>(dot + 0x4B400000u);
                sums[t][r] =
                    fma(fma(biased, scale[r], -12582912.0f * scale[r]), factor, sums[t][r]);
            }
        }
    }
}

template <int TOKENS, int QTYPE, int COLUMNS>
inline void add_run(const thread Quad<QTYPE, COLUMNS> &quad, const device Group<HALVES> *x,
                    const thread uint *starts, uint begin, uint end, thread float4 *sums) {
    NO_UNROLL
    for (uint g = begin; g < end; g++) {
        uint4 words[bits(QTYPE)];
        UNROLL
        for (uint i = 0; i < bits(QTYPE); i++) words[i] = word_of(quad, g, i);
        float4 scale = scale_of(quad, g), dots[TOKENS]; // Whole numbers this small never round.
        UNROLL
        for (uint t = 0; t < TOKENS; t++) dots[t] = float4(0.0f);
        multiply<QTYPE, TOKENS, 32, half4>(words, x + g, starts, 0, dots);
        UNROLL
        for (uint n = 0; n < 4 * TOKENS; n++) {
            uint t = n / 4, r = n % 4;
            sums[t][r] = fma(scale[r] * dots[t][r], x[starts[t] + g].scale, sums[t][r]);
        }
    }
}

template <int TOKENS, int QTYPE, int COLUMNS>
inline void add_run(const thread Quad<QTYPE, COLUMNS> &quad, const device Group<FLOATS> *x,
                    const thread uint *starts, uint begin, uint end, thread float4 *sums) {
    // A DeltaNet's gates are so few rows that all of their time is in waiting for loads.
    constexpr uint AHEAD = TOKENS == 1 ? 16 / fields(QTYPE) : TOKENS <= 4 ? 8 : 4;
    constexpr uint COUNT = AHEAD * fields(QTYPE);
    NO_UNROLL
    for (uint column = 32 * begin; column < 32 * end; column += COUNT) {
        uint4 words[AHEAD];
        UNROLL
        for (uint i = 0; i < AHEAD; i++) words[i] = word_of(quad, 0, column / fields(QTYPE) + i);
        multiply<QTYPE, TOKENS, COUNT, float4>(words, x + column / 32, starts, column % 32, sums);
    }
}

} // namespace bonsai

template <int QTYPE, int COLUMNS, int FORMAT, int TOKENS, int HEIGHT, int THREADS, int EPILOGUE,
          int OUT_FORMAT>
[[kernel]] void gemv(const device float *x, const constant int *x_shape,
                     const device uint32_t *words, const device float16_t *scales,
                     const constant int32_t &rows, const device float *residual, device float *y,
                     uint3 threadgroup_position_in_grid [[threadgroup_position_in_grid]],
                     uint thread_index_in_threadgroup [[thread_index_in_threadgroup]]) {
    using namespace bonsai;
    constexpr uint GROUPS = COLUMNS / 32, RUNS = (GROUPS + 7) / 8;
    constexpr uint QUADS = HEIGHT / 4, AT_ONCE = THREADS / QUADS;
    threadgroup float4 run_sums[AT_ONCE * TOKENS * QUADS];
    threadgroup float totals[TOKENS * HEIGHT];
    uint tid = thread_index_in_threadgroup;
    Patch<TOKENS, HEIGHT, EPILOGUE> patch = {threadgroup_position_in_grid.x * TOKENS,
                                             uint(x_shape[0]), threadgroup_position_in_grid.y,
                                             uint(rows)};
    Quad<QTYPE, COLUMNS> quad =
        quad_at<QTYPE, COLUMNS>(words, scales, row_of(patch, tid % QUADS * 4));
    uint starts[TOKENS];
    UNROLL
    for (uint t = 0; t < TOKENS; t++) starts[t] = token_of(patch, t) * GROUPS;

    NO_UNROLL
    for (uint done = 0; done < RUNS; done += AT_ONCE) {
        float4 sums[TOKENS];
        UNROLL
        for (uint t = 0; t < TOKENS; t++) sums[t] = float4(0.0f);
        uint begin = 8 * (done + tid / QUADS), end = min(begin + 8, uint(GROUPS));
        add_run<TOKENS>(quad, (const device Group<FORMAT> *)x, starts, begin, end, sums);

        if (done > 0) threadgroup_barrier(mem_flags::mem_threadgroup);
        UNROLL
        for (uint t = 0; t < TOKENS; t++)
            run_sums[(tid / QUADS * TOKENS + t) * QUADS + tid % QUADS] = sums[t];
        threadgroup_barrier(mem_flags::mem_threadgroup);
        for (uint i = tid; i < TOKENS * HEIGHT; i += THREADS) {
            const threadgroup float *mine = (const threadgroup float *)run_sums + i;
            float total = done > 0 ? totals[i] : 0.0f;
            UNROLL
            for (uint run = 0; run < AT_ONCE; run++) total += mine[run * TOKENS * HEIGHT];
            totals[i] = total;
        }
    }
    finish<THREADS, OUT_FORMAT>(patch, totals, tid, residual, y);
}
