// The tensor unit of an M5 or later, which multiplies signed bytes into exact 32-bit sums.
//
// Lanes   In a 16 x 16 fragment, a lane with line r and place p has elements 4p to 4p + 3 of lines
//         r and r + 8. The left operand is one fragment, the right two, and the sums two.
// Limits  Only macOS 26.2 and later can compile this file.
#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>

#include "common.metal"
#include "lanes.metal"

namespace bonsai {

// Finds the dot products of 16 left lines with 32 right lines. All 32 lanes call this together.
//
// A lane brings STEPS words for each of its two left and four right lines, and gets 16 sums. The
// unit takes a depth of 16 at a time, so it runs once for each word.
// A cooperative tensor has no fixed size, so LLVM inlines this function only when forced to.
template <int STEPS, typename Words>
__attribute__((always_inline)) inline void
dot_products(const thread Words *lefts, const thread Words *rights, thread int *dots) {
    using mpp::tensor_ops::matmul2d;
    using mpp::tensor_ops::matmul2d_descriptor;
    // M, N and K; whether to transpose the left input and the right; whether to relax precision.
    constexpr auto SET =
        matmul2d_descriptor(16, 32, 16, false, true, false, matmul2d_descriptor::mode::multiply);
    constexpr auto ADD = matmul2d_descriptor(16, 32, 16, false, true, false,
                                             matmul2d_descriptor::mode::multiply_accumulate);
    matmul2d<SET, metal::execution_simdgroup> set;
    matmul2d<ADD, metal::execution_simdgroup> add;
    auto left = add.get_left_input_cooperative_tensor<int8_t, int8_t, int32_t>();
    auto right = add.get_right_input_cooperative_tensor<int8_t, int8_t, int32_t>();
    auto sums = add.get_destination_cooperative_tensor<metal::remove_addrspace_t<decltype(left)>,
                                                       metal::remove_addrspace_t<decltype(right)>,
                                                       int32_t>();
    UNROLL
    for (uint k = 0; k < STEPS; k++) {
        UNROLL
        for (ushort i = 0; i < 8; i++) left[i] = as_type<char4>(uint(lefts[i / 4][k]))[i % 4];
        UNROLL
        for (ushort i = 0; i < 16; i++) right[i] = as_type<char4>(uint(rights[i / 4][k]))[i % 4];
        if (k == 0)
            set.run(left, right, sums);
        else
            add.run(left, right, sums);
    }
    UNROLL
    for (ushort i = 0; i < 16; i++) dots[i] = sums[i];
}

} // namespace bonsai
