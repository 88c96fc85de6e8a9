// Shows whether the GPU's own fma rounds only once. Vulkan allows it to round the product too.
//
// Grid    (32). Each thread writes fma(x, x, -1).
template <int THREADS>
[[kernel]] void fused(const device float *x, device float *y,
                      uint thread_index_in_threadgroup [[thread_index_in_threadgroup]]) {
    uint i = thread_index_in_threadgroup;
    y[i] = __builtin_fmaf(x[i], x[i], -1.0f);
}
