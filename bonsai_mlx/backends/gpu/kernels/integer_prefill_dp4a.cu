// integer_prefill.metal with int8 dot products.
//
// Method  The four lanes of a line pass their rows around, so that each sees the whole depth.
#include "quad_lanes.metal"

namespace bonsai {

typedef int Dot;

template <bool UNSIGNED>
inline void add_products(const uint4 *rows, const uint4 *queries, uint lane, Dot *sums) {
    uint place = place_of(lane);
    NO_UNROLL
    for (uint turn = 0; turn < 4; turn++) {
        const uint4 *own = queries + 8 * place + (place ^ turn); // This turn's depth.
        uint4 passed[2];
        UNROLL
        for (uint i = 0; i < 8; i++)
            passed[i / 4][i % 4] = simd_shuffle_xor(rows[i / 4][i % 4], ushort(turn));
        UNROLL
        for (uint i = 0; i < 16; i++) {
            uint j = i / 4, r = i / 2 % 2, e = i % 2;
            uint4 query = own[4 * (8 * j + e)];
            UNROLL
            for (uint k = 0; k < 4; k++) sums[i] = dot4<UNSIGNED>(query[k], passed[r][k], sums[i]);
        }
    }
}

} // namespace bonsai

#include "integer_prefill.metal"
