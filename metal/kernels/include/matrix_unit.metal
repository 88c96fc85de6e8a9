// A Mac's matrix unit, which multiplies 8 x 8 floats and sums in an unspecified order.
//
// A lane at place p holds elements 2p and 2p + 1 of its line in each matrix.
#include "common.metal"
#include "lanes.metal"

namespace bonsai {

// a @ b + c. Matrices that stay live are reported to spill, so each exists only for the multiply.
inline float2 multiply_add(float2 a, float2 b, float2 c) {
    simdgroup_float8x8 left, right, sum;
    UNROLL
    for (uint e = 0; e < 2; e++) {
        left.thread_elements()[e] = a[e];
        right.thread_elements()[e] = b[e];
        sum.thread_elements()[e] = c[e];
    }
    simdgroup_multiply_accumulate(sum, left, right, sum);
    return float2(sum.thread_elements()[0], sum.thread_elements()[1]);
}

} // namespace bonsai
