// Applies each operation that the kernels rely on to given operands, for the self-check to judge.
//
// Grid    (COUNT). y is [operation][COUNT], in the order of PROBES in gpu/tuning/probes.py.
#include "common.metal"

template <int COUNT>
[[kernel]] void probe(const device float *a, const device float *b, const device float *c,
                      device float *y, uint3 thread_position_in_grid [[thread_position_in_grid]],
                      uint thread_index_in_simdgroup [[thread_index_in_simdgroup]]) {
    uint i = thread_position_in_grid.x;
    float results[10] = {
        float(thread_index_in_simdgroup),
        a[i] + b[i],
        a[i] * b[i] + c[i],
        fma(a[i], b[i], c[i]),
        precise::divide(a[i], b[i]),
        precise::sqrt(fabs(a[i])),
        rint(a[i]),
        float(half(c[i])),
        bonsai::exponential(-fabs(c[i])),
        bonsai::tree_sum(a[i]),
    };
    for (uint n = 0; n < 10; n++) y[n * COUNT + i] = results[n];
}
