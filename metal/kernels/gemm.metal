// y = x @ weights.T for many tokens and packed weights, on the matrix unit.
//
// Grid    (128 for each TOKENS tokens, one for each 64 rows). A SIMD group takes 16 rows.
// Method  The unit's order of summation is unspecified, so the unit only forms each group's integer
//         dot product, which is exact. Scales are then applied lane by lane.
// PAIRED  1-bit and ternary sums fill half of a float's mantissa, so an element can hold two tokens
//         as low + 4096 * high, which halves the multiplies. This needs a true float32 unit.
#include "matrix.metal"
#include "matrix_unit.metal"

namespace bonsai {

template <int COUNT>
inline float2 dot_products(const thread float2 *values, const thread float2 *weights, float start) {
    float2 sum = float2(start);
    UNROLL
    for (uint k = 0; k < COUNT; k++) sum = multiply_add(values[k], weights[k], sum);
    return sum;
}

// Two tokens' dot products, as (low, low, 4096 * high, 4096 * high). No sum reaches 2^24.
//
// Adding and taking away ROUNDER leaves the nearest multiple of its last place. Ternary sums are
// split after 16 columns, when |low| < 2048. A 1-bit `high` has the parity of the group's sum, so
// once `start` has made it even, |low| < 4096 is enough.
template <int QTYPE>
inline float4 paired_dot_products(const thread float2 *values, const thread float2 *weights,
                                  int high_sum) {
    constexpr uint COUNT = QTYPE == BINARY ? 4 : 2;
    constexpr float ROUNDER = 12582912.0f * (QTYPE == BINARY ? 8192.0f : 4096.0f);
    float start = QTYPE == BINARY && (high_sum & 1) != 0 ? 4096.0f : 0.0f;
    float4 dots = float4(0.0f);
    UNROLL
    for (uint k = 0; k < 4; k += COUNT) {
        float2 both = dot_products<COUNT>(values + k, weights + k, start);
        UNROLL
        for (uint e = 0; e < 2; e++) {
            float high = (both[e] + ROUNDER) - ROUNDER, low = both[e] - high;
            dots[e] = k == 0 ? low : dots[e] + low;
            dots[2 + e] = k == 0 ? high - start : dots[2 + e] + high;
        }
    }
    return dots;
}

} // namespace bonsai

template <int QTYPE, int COLUMNS, int TOKENS, int PAIRED, int EPILOGUE, int OUT_FORMAT>
[[kernel]] void gemm(const device float *x, const constant int *x_shape,
                     const device uint32_t *words, const device float16_t *scales,
                     const constant int32_t &rows, const device float *residual, device float *y,
                     uint3 threadgroup_position_in_grid [[threadgroup_position_in_grid]],
                     uint thread_index_in_threadgroup [[thread_index_in_threadgroup]]) {
    using namespace bonsai;
    constexpr uint GROUPS = COLUMNS / 32, DOWN = TOKENS / 8, STEP = PAIRED ? 2 : 1;
    threadgroup float4 totals[TOKENS * 16];
    uint tid = thread_index_in_threadgroup, lane = tid % 32;
    uint line = line_of(lane), place = 2 * place_of(lane);
    Patch<TOKENS, 64, EPILOGUE> patch = {threadgroup_position_in_grid.x * TOKENS, uint(x_shape[0]),
                                         threadgroup_position_in_grid.y, uint(rows)};
    // A lane's places in two matrices are four adjacent rows, and it owns their totals.
    uint first_row = tid / 32 * 16 + 2 * place;
    Quad<QTYPE, COLUMNS> quad = quad_at<QTYPE, COLUMNS>(words, scales, row_of(patch, first_row));
    threadgroup float4 *mine = totals + line * 16 + first_row / 4;

    float4 sums[DOWN];
    uint starts[DOWN];
    UNROLL
    for (uint d = 0; d < DOWN; d++) {
        mine[128 * d] = sums[d] = float4(0.0f);
        starts[d] = token_of(patch, 8 * d + line) * GROUPS;
    }

    NO_UNROLL
    for (uint g = 0; g < GROUPS; g++) {
        // Multiply k covers columns k, k + 4, ..., so that a lane reads adjacent ones on each side.
        uint4 word = word_of(quad, g, 4 * line / fields(QTYPE));
        uint4 negative = QTYPE == TERNARY ? word_of(quad, g, 1) : word;
        uint shift = 4 * line % fields(QTYPE) * field_bits(QTYPE);
        float4 scale = scale_of(quad, g);
        float2 weights[2][4];
        UNROLL
        for (uint n = 0; n < 16; n++) {
            uint r = n / 4, k = n % 4;
            weights[r / 2][k][r % 2] = field<QTYPE>(word[r] >> shift, k, negative[r] >> shift);
        }

        UNROLL
        for (uint d = 0; d < DOWN; d += STEP) {
            const device Group<HALVES> *low = (const device Group<HALVES> *)x + starts[d] + g;
            const device Group<HALVES> *high = low + (starts[d + STEP - 1] - starts[d]);
            float2 values[4];
            UNROLL
            for (uint e = 0; e < 2; e++) {
                half4 a = ((const device half4 *)low)[place + e];
                half4 b = ((const device half4 *)high)[place + e];
                UNROLL
                for (uint k = 0; k < 4; k++)
                    values[k][e] = PAIRED ? fma(4096.0f, float(b[k]), float(a[k])) : float(a[k]);
            }
            UNROLL
            for (uint r = 0; r < 4; r += 2) {
                float4 dots =
                    PAIRED ? paired_dot_products<QTYPE>(values, weights[r / 2], high->sum)
                           : float4(dot_products<4>(values, weights[r / 2], 0.0f), float2(0.0f));
                UNROLL
                for (uint n = 0; n < 2 * STEP; n++) {
                    uint t = d + n / 2, row = r + n % 2;
                    float product = (n < 2 ? scale[row] : scale[row] * (1.0f / 4096)) * dots[n];
                    sums[t][row] = fma(product, (n < 2 ? low : high)->scale, sums[t][row]);
                }
            }
        }

        if (g % 8 == 7 || g == GROUPS - 1) {
            UNROLL
            for (uint d = 0; d < DOWN; d++) {
                mine[128 * d] += sums[d];
                sums[d] = float4(0.0f);
            }
        }
    }
    finish<128, OUT_FORMAT>(patch, (const threadgroup float *)totals, tid, residual, y);
}
