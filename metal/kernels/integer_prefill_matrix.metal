// integer_prefill.metal on a Mac's matrix unit, which must keep 22 bits in its sums.
//
// Method  Multiply m covers depths m, m + 8, ..., so that a lane reads adjacent bytes on each side.
#include "byte_floats.metal"
#include "matrix_unit.metal"

namespace bonsai {

typedef float Dot;

template <bool UNSIGNED>
inline void add_products(const thread uint4 *rows, const threadgroup uint4 *queries, uint lane,
                         thread Dot *sums) {
    const threadgroup uint2 *own =
        (const threadgroup uint2 *)queries + 16 * place_of(lane) + line_of(lane);
    UNROLL
    for (uint j = 0; j < 4; j++) {
        uint2 even = own[64 * j], odd = own[64 * j + 8];
        UNROLL
        for (uint m = 0; m < 8; m++) {
            float2 right =
                float2(byte_of<UNSIGNED>(even[m / 4], m % 4), byte_of<UNSIGNED>(odd[m / 4], m % 4));
            UNROLL
            for (uint r = 0; r < 2; r++) {
                float2 left = float2(byte_of<false>(rows[r][m / 4], m % 4),
                                     byte_of<false>(rows[r][2 + m / 4], m % 4));
                thread Dot *two = sums + 4 * j + 2 * r;
                float2 sum = multiply_add(left, right, float2(two[0], two[1]));
                two[0] = sum[0];
                two[1] = sum[1];
            }
        }
    }
}

} // namespace bonsai

#include "integer_prefill.metal"
