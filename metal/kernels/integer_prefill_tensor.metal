// integer_prefill.metal on the tensor unit of an M5 or later.
//
// Method  Both of the unit's operands are signed. So an unsigned weight w goes in as w - 128, and a
//         second product, with -128 throughout, is taken away.
// Queries Line 16h + 4p + 2i + e of the second operand is query 16h + 8i + 2p + e, so that the
//         sums of a lane at place p are those that the kernel expects.
// Limits  Only macOS 26.2 and later can compile this file.
#include "tensor_unit.metal"

namespace bonsai {

typedef int Dot;

// A cooperative tensor has no fixed size, so this function too must be inlined.
template <bool UNSIGNED>
__attribute__((always_inline)) inline void add_products(const thread uint4 *rows,
                                                        const threadgroup uint4 *queries, uint lane,
                                                        thread Dot *sums) {
    uint line = line_of(lane);
    uint4 right[4], lowest[4];
    UNROLL
    for (uint n = 0; n < 4; n++) {
        uint query = n / 2 * 16 + line / 2 % 2 * 8 + (n % 2 * 2 + line / 4) * 2 + line % 2;
        uint4 words = queries[4 * query + place_of(lane)];
        UNROLL
        for (uint k = 0; k < 4; k++) {
            lowest[n][k] = 0x80808080u;
            right[n][k] = UNSIGNED ? words[k] ^ 0x80808080u : words[k];
        }
    }
    int dots[16], offsets[16];
    dot_products<4>(rows, right, dots);
    if (UNSIGNED) dot_products<4>(rows, lowest, offsets);
    UNROLL
    for (uint i = 0; i < 16; i++) {
        uint j = i / 8 * 2 + i / 2 % 2, r = i / 4 % 2;
        sums[4 * j + 2 * r + i % 2] += UNSIGNED ? dots[i] - offsets[i] : dots[i];
    }
}

} // namespace bonsai

#include "integer_prefill.metal"
