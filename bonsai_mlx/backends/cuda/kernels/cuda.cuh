// Metal's functions, as far as the kernels use them, in CUDA. Compile it with -default-device.
#include <ptx.cuh>
#include <metal.cuh>

inline uint thread_index() {
    return threadIdx.x;
}

inline uint3 threadgroup_position() {
    return {blockIdx.x, blockIdx.y, blockIdx.z};
}

inline ushort float_to_half(float x) {
    return ptx::float_to_half(x);
}

inline float half_to_float(ushort bits) {
    return ptx::half_to_float(bits);
}

template <bool UNSIGNED> inline int dot4(uint a, uint b, int sum) {
    return UNSIGNED ? ptx::dp4a_unsigned(a, b, sum) : __dp4a(int(a), int(b), sum);
}

namespace precise {
inline float divide(float a, float b) {
    return __fdiv_rn(a, b);
}
inline float sqrt(float x) {
    return __fsqrt_rn(x);
}
} // namespace precise

inline uint popcount(uint x) {
    return __popc(x);
}

inline void threadgroup_barrier(mem_flags) {
    __syncthreads();
}

inline uint simd_ballot(bool x) {
    return __ballot_sync(~0u, x);
}
template <typename T> inline T simd_shuffle(T x, ushort lane) {
    return __shfl_sync(~0u, x, lane);
}
template <typename T> inline T simd_shuffle_xor(T x, ushort mask) {
    return __shfl_xor_sync(~0u, x, mask);
}
template <typename T> inline T simd_shuffle_up(T x, ushort delta) {
    return __shfl_up_sync(~0u, x, delta);
}

inline int simd_sum(int x) {
#if __CUDA_ARCH__ >= 800
    return __reduce_add_sync(~0u, x);
#else
    for (ushort distance = 16; distance > 0; distance /= 2) x += simd_shuffle_xor(x, distance);
    return x;
#endif
}

inline float simd_max(float x) {
#if __CUDA_ARCH__ >= 800
    // With a negative float's other bits flipped, floats are in the order of integers.
    int bits = as_type<int>(x), most = __reduce_max_sync(~0u, bits ^ (bits >> 31 & 0x7FFFFFFF));
    return as_type<float>(most ^ (most >> 31 & 0x7FFFFFFF));
#else
    for (ushort distance = 16; distance > 0; distance /= 2)
        x = fmax(x, simd_shuffle_xor(x, distance));
    return x;
#endif
}

// For launch bounds: 384 leave each thread 168 registers. Told nothing, ptxas spills to fit more.
#define RESIDENT_THREADS (__CUDA_ARCH__ >= 1000 ? 256 : 384)

#define THREADGROUP_ARRAY __shared__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
