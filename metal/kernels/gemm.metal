// y = x @ weights.T for many tokens, on the matrix unit. The layout is that of gemv.metal.
//
// Grid    (32 for each 8 * ACROSS rows, one for each 8 * DOWN tokens). A SIMD group holds
//         DOWN x ACROSS tiles of 8 tokens by 8 rows, and needs no memory or barrier.
// Method  The unit's order of summation is unspecified, so it only forms each group's integer sum,
//         which is exact: four multiplies from zero. Scales are then applied lane by lane.
// Lanes   A lane owns line (l / 4 & 4) + l / 2 % 4 of a tile, and two places in it. Apple does not
//         document this; MLX relies on it too, and the self-check confirms it.
#include "common.metal"

template <int BITS, int ROWS, int COLUMNS, int DOWN, int ACROSS, bool RESIDUAL>
[[kernel]] void gemm(const device uint32_t *groups, const constant int *groups_shape,
                     const device uint32_t *signs, const device float16_t *scales,
                     const device float *residual, device float *y,
                     uint3 thread_position_in_grid [[thread_position_in_grid]]) {
    constexpr uint GROUPS = COLUMNS / 32;
    uint lane = thread_position_in_grid.x % 32, tokens = uint(groups_shape[0]);
    uint line = ((lane / 4) & 4) + lane / 2 % 4, place = ((lane / 4) & 2) * 2 + lane % 2 * 2;
    uint first_row = thread_position_in_grid.x / 32 * 8 * ACROSS + place;
    uint first_token = thread_position_in_grid.y * 8 * DOWN + line;

    float2 totals[DOWN][ACROSS], sums[DOWN][ACROSS];
    UNROLL
    for (uint i = 0; i < DOWN * ACROSS; i++)
        totals[i / ACROSS][i % ACROSS] = sums[i / ACROSS][i % ACROSS] = float2(0.0f);

    for (uint g = 0; g < GROUPS; g++) {
        // Multiply k covers columns 8 * (j / 2) + 2 * k + j % 2 for j < 8, which lets each lane
        // take its activations from 16 adjacent bytes.
        simdgroup_half8x8 weights[ACROSS][4];
        float2 weight_scales[ACROSS];
        UNROLL
        for (uint a = 0; a < ACROSS; a++) {
            uint tile = (first_row + 8 * a) / 16, row = (first_row + 8 * a) % 16;
            UNROLL
            for (uint e = 0; e < 2; e++) {
                const device uint32_t *words = signs + (tile * GROUPS + g) * BITS * 16 + row + e;
                uint shift = line / 2 * 8 + line % 2;
                uint first = words[0] >> shift, last = words[(BITS - 1) * 16] >> shift;
                UNROLL
                for (uint k = 0; k < 4; k++) {
                    bool set = (first & (1u << 2 * k)) != 0, negative = (last & (1u << 2 * k)) != 0;
                    float weight = BITS == 1  ? (set ? 1.0f : -1.0f)
                                   : negative ? -1.0f
                                   : set      ? 1.0f
                                              : 0.0f;
                    weights[a][k].thread_elements()[e] = half(weight);
                }
                weight_scales[a][e] = float(scales[(tile * (GROUPS / 4) + g / 4) * 16 + row + e]);
            }
        }
        UNROLL
        for (uint d = 0; d < DOWN; d++) {
            uint token = min(first_token + 8 * d, tokens - 1);
            const device bonsai::Group *x =
                (const device bonsai::Group *)groups + token * GROUPS + g;
            simdgroup_half8x8 values[4];
            UNROLL
            for (uint i = 0; i < 8; i++)
                values[i / 2].thread_elements()[i % 2] = x->values[4 * place + i];
            UNROLL
            for (uint a = 0; a < ACROSS; a++) {
                simdgroup_float8x8 whole = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
                UNROLL
                for (uint k = 0; k < 4; k++)
                    simdgroup_multiply_accumulate(whole, values[k], weights[a][k], whole);
                float2 dots = float2(whole.thread_elements()[0], whole.thread_elements()[1]);
                sums[d][a] = fma(weight_scales[a] * dots, float2(x->scale), sums[d][a]);
                if (g % 8 == 7 || g == GROUPS - 1) {
                    totals[d][a] += sums[d][a];
                    sums[d][a] = float2(0.0f);
                }
            }
        }
    }

    UNROLL
    for (uint d = 0; d < DOWN; d++) {
        UNROLL
        for (uint i = 0; i < 2 * ACROSS; i++) {
            uint token = first_token + 8 * d, row = first_row + i / 2 * 8 + i % 2;
            if (token >= tokens || row >= ROWS) continue;
            float total = totals[d][i / 2][i % 2];
            y[token * ROWS + row] = RESIDUAL ? total + residual[token * ROWS + row] : total;
        }
    }
}
