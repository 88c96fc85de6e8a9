// y = x @ weights.T for a few tokens, straight from 1-bit or ternary weights.
//
// Layout  signs: [16-row tile][32-column group][BITS][row] words, so that one uint4 is four rows.
//         1-bit: a set bit is +1. Ternary: a mask of nonzero weights, then one of negative ones.
//         scales: [tile][128-column block][row]. Rows are padded with zeros to a multiple of 128.
// Grid    (THREADS for each TILES tiles, tokens). A thread takes four rows of one run of 256
//         columns. After the barrier, a thread for each row adds that row's runs in order.
// ENDING  0 writes the totals, and 1 adds the residual to them. 2 is SwiGLU with the quantizer:
//         the four tiles are then 32 gate rows and their 32 up rows, and y is Groups.
#include "common.metal"

namespace bonsai {

// scale * I for four rows, with I from one popcount for each bit plane of the activations.
template <int BITS>
inline float4 by_popcount(uint4 first, uint4 negative, const device Group *x, float4 scale) {
    uint4 sum = uint4(0);
    for (int p = 7; p >= 0; p--) {
        uint4 plane = uint4(x->planes[p]);
        uint4 count = popcount((BITS == 1 ? plane : plane ^ negative) & first);
        sum = p == 7 ? sum - count : sum + sum + count;
    }
    // 1-bit: I = 2 * (sum where set) - (sum of all). Ternary: -q is ~q + 1.
    uint4 whole = BITS == 1 ? sum + sum - uint4(uint(x->sum)) : sum + popcount(negative);
    // These bits are the float 12582912 + I, so the fma is exact and no conversion is needed.
    return fma(as_type<float4>(whole + uint4(0x4B400000u)), scale, -12582912.0f * scale);
}

// The same number, by selecting and adding. Sums of whole numbers this small never round.
template <int BITS>
inline float4 by_select(uint4 first, uint4 negative, const device Group *x, float4 scale) {
    float4 sum = float4(0.0f);
    for (uint i = 0; i < 32; i++) {
        uint4 bit = uint4(1u << i);
        float4 value = float4(float(x->values[i]));
        if (BITS == 2) value = select(value, -value, (negative & bit) != uint4(0));
        sum += select(float4(0.0f), value, (first & bit) != uint4(0));
    }
    return scale * (BITS == 1 ? sum + sum - float4(float(x->sum)) : sum);
}

} // namespace bonsai

template <int BITS, int ROWS, int COLUMNS, bool POPCOUNT, int TILES, int THREADS, int ENDING,
          typename Output>
[[kernel]] void gemv(const device uint32_t *groups, const device uint32_t *signs,
                     const device float16_t *scales, const device float *residual, device Output *y,
                     uint3 threadgroup_position_in_grid [[threadgroup_position_in_grid]],
                     uint thread_index_in_threadgroup [[thread_index_in_threadgroup]]) {
    constexpr uint GROUPS = COLUMNS / 32, RUNS = (GROUPS + 7) / 8, QUADS = 4 * TILES;
    threadgroup float4 sums[RUNS * QUADS];
    uint me = thread_index_in_threadgroup;
    uint part = threadgroup_position_in_grid.x, token = threadgroup_position_in_grid.y;
    const device bonsai::Group *x = (const device bonsai::Group *)groups + token * GROUPS;

    for (uint item = me; item < RUNS * QUADS; item += THREADS) {
        uint run = item / QUADS, n = item % QUADS / 4, quad = item % 4;
        uint tile = ENDING == 2 ? n / 2 * (ROWS / 32) + 2 * part + n % 2 : part * TILES + n;
        const device uint4 *words = (const device uint4 *)signs + tile * GROUPS * BITS * 4 + quad;
        const device half4 *halves = (const device half4 *)scales + tile * GROUPS + quad;
        float4 sum = float4(0.0f);
        for (uint block = 2 * run; block < 2 * run + 2 && block < GROUPS / 4; block++) {
            float4 scale = float4(halves[4 * block]);
            for (uint g = 4 * block; g < 4 * block + 4; g++) {
                uint4 first = words[g * BITS * 4], last = words[(g * BITS + BITS - 1) * 4];
                float4 product = POPCOUNT ? bonsai::by_popcount<BITS>(first, last, x + g, scale)
                                          : bonsai::by_select<BITS>(first, last, x + g, scale);
                sum = fma(product, float4(x[g].scale), sum);
            }
        }
        sums[item] = sum;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    if (me >= (ENDING == 2 ? 32 : 16 * TILES)) return;
    const threadgroup float *mine = (const threadgroup float *)sums + me;
    float total = 0.0f, up = 0.0f;
    for (uint run = 0; run < RUNS; run++) {
        total += mine[run * 4 * QUADS];
        if (ENDING == 2) up += mine[run * 4 * QUADS + 32];
    }
    uint row = part * 16 * TILES + me, at = token * ROWS + row;
    if (ENDING == 2) {
        device bonsai::Group *group = (device bonsai::Group *)y + token * (ROWS / 64) + part;
        bonsai::quantize(bonsai::swiglu(total, up), me, group);
    } else if (row < ROWS) {
        ((device float *)y)[at] = ENDING == 1 ? total + residual[at] : total;
    }
}
