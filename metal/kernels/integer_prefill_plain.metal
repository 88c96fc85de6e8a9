// integer_prefill.metal in ordinary float arithmetic, for a GPU whose units cannot be used.
//
// Method  The four lanes of a line pass their rows around, so that each sees the whole depth.
#include "byte_floats.metal"
#include "quad_lanes.metal"

namespace bonsai {

typedef float Dot;

template <bool UNSIGNED>
inline void add_products(const thread uint4 *rows, const threadgroup uint4 *queries, uint lane,
                         thread Dot *sums) {
    uint place = place_of(lane);
    NO_UNROLL
    for (uint turn = 0; turn < 4; turn++) {
        const threadgroup uint *words = (const threadgroup uint *)(queries + (place ^ turn));
        UNROLL
        for (uint k = 0; k < 4; k++) {
            float4 low = bytes_of<false>(simd_shuffle_xor(uint(rows[0][k]), ushort(turn)));
            float4 high = bytes_of<false>(simd_shuffle_xor(uint(rows[1][k]), ushort(turn)));
            UNROLL
            for (uint n = 0; n < 8; n++) {
                uint j = n / 2, e = n % 2;
                float4 query = bytes_of<UNSIGNED>(words[16 * (8 * j + 2 * place + e) + k]);
                sums[4 * j + e] = chain(query, low, sums[4 * j + e]);
                sums[4 * j + 2 + e] = chain(query, high, sums[4 * j + 2 + e]);
            }
        }
    }
}

} // namespace bonsai

#include "integer_prefill.metal"
