// silu(gate) * up, then the quantizer. It follows gemm.metal; gemv.metal has it built in.
//
// Grid    (COLUMNS, tokens). A SIMD group writes one Group.
#include "common.metal"

template <int COLUMNS>
[[kernel]] void swiglu(const device float *gate_up, device uint32_t *groups,
                       uint3 thread_position_in_grid [[thread_position_in_grid]]) {
    uint column = thread_position_in_grid.x, token = thread_position_in_grid.y;
    const device float *gate = gate_up + token * 2 * COLUMNS + column;
    bonsai::quantize(bonsai::swiglu(gate[0], gate[COLUMNS]), column % 32,
                     (device bonsai::Group *)groups + (token * COLUMNS + column) / 32);
}
