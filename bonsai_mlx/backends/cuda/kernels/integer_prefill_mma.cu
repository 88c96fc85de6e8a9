// integer_prefill.metal on the int8 tensor cores. One instruction takes 8 queries and half the
// depth.
#include "quad_lanes.metal"

namespace bonsai {

typedef int Dot;

template <bool UNSIGNED>
inline void add_products(const uint4 *rows, const uint4 *queries, uint lane, Dot *sums) {
    UNROLL
    for (uint j = 0; j < 4; j++) {
        uint4 b = queries[32 * j + lane];
        UNROLL
        for (uint k = 0; k < 4; k += 2) {
            uint a[4] = {rows[0][k], rows[1][k], rows[0][k + 1], rows[1][k + 1]};
            ptx::mma<UNSIGNED>(sums + 4 * j, a, b.at + k);
        }
    }
}

} // namespace bonsai

#include "integer_prefill.metal"
