// Metal's functions, as far as the kernels use them, for Clang and the translator.
//
// GPU_LANES  The lanes in the GPU's subgroups, up to 32, or 1 to use no subgroups. The kernels need
//            SIMD groups of 32, so several narrower subgroups make one, through memory.
// GPU_FUSES  Whether the GPU's own fma rounds only once.
#define memcpy __builtin_memcpy
inline float fma(float a, float b, float c);

#include <intrinsics.h>
#include <metal.cuh>
#include <exact.h>

#define THREADGROUP_ARRAY extern // To the translator, every global is threadgroup memory.
#define UNROLL _Pragma("clang loop unroll(full)")
#define NO_UNROLL _Pragma("clang loop unroll(disable)")

struct uint3 {
    uint x, y, z;
};

// Vulkan does not say which local indexes share a subgroup, so threads are numbered by subgroup.
inline uint thread_index() {
    return GPU_LANES == 1 ? gpu_local_index()
                          : gpu_subgroup_index() * GPU_LANES + gpu_subgroup_lane();
}

inline uint3 threadgroup_position() {
    return {gpu_threadgroup_x(), gpu_threadgroup_y(), gpu_threadgroup_z()};
}

inline void threadgroup_barrier(mem_flags) {
    gpu_barrier();
}

inline float fma(float a, float b, float c) {
    return GPU_FUSES ? __builtin_fmaf(a, b, c) : exact::fma(a, b, c);
}

namespace precise {
using exact::divide;
using exact::sqrt;
} // namespace precise

inline ushort float_to_half(float x) {
    return exact::to_half(x);
}

inline float half_to_float(ushort bits) {
    return gpu_half_to_float(bits);
}

template <bool UNSIGNED> inline int dot4(uint a, uint b, int sum) {
    return sum + (UNSIGNED ? gpu_dot_unsigned(a, b) : gpu_dot_signed(a, b));
}

inline uint min(uint a, uint b) {
    return a < b ? a : b;
}

#define fabs __builtin_fabsf
#define fmax __builtin_fmaxf
#define fmin __builtin_fminf
#define rint __builtin_rintf
#define popcount(x) uint(__builtin_popcount(x))

THREADGROUP_ARRAY uint mailboxes[256];

// Posts each lane's x, and returns what `read` makes of the SIMD group's 32 values.
template <typename T, typename Read> inline T through_memory(T x, Read read) {
    T *posted = (T *)mailboxes + thread_index() / 32 * 32;
    posted[thread_index() % 32] = x;
    gpu_rendezvous();
    T result = read(posted);
    gpu_rendezvous();
    return result;
}

// Combines the results of a SIMD group's subgroups, given that of this lane's subgroup.
template <typename T, typename Combine> inline T across_subgroups(T own, Combine combine) {
    if (GPU_LANES == 32) return own;
    return through_memory(own, [&](const T *posted) {
        T result = posted[0];
        UNROLL
        for (uint lane = GPU_LANES; lane < 32; lane += GPU_LANES)
            result = combine(result, posted[lane]);
        return result;
    });
}

template <typename T> inline T simd_shuffle(T x, ushort lane) {
    if (GPU_LANES == 32) return as_type<T>(gpu_subgroup_shuffle(as_type<uint>(x), lane));
    return through_memory(x, [&](const T *posted) { return posted[lane]; });
}

template <typename T> inline T simd_shuffle_xor(T x, ushort mask) {
    if (GPU_LANES == 32 || (GPU_LANES > 1 && mask < GPU_LANES))
        return as_type<T>(gpu_subgroup_shuffle_xor(as_type<uint>(x), mask));
    return simd_shuffle(x, thread_index() % 32 ^ mask);
}

template <typename T> inline T simd_shuffle_up(T x, ushort delta) {
    uint lane = thread_index() % 32;
    return simd_shuffle(x, lane < delta ? lane : lane - delta);
}

inline uint simd_ballot(bool x) {
    uint votes = GPU_LANES == 1 ? x : gpu_subgroup_ballot(x);
    uint first_lane = thread_index() % 32 / GPU_LANES * GPU_LANES;
    return across_subgroups(votes << first_lane, [](uint a, uint b) { return a | b; });
}

inline int simd_sum(int x) {
    int own = GPU_LANES == 1 ? x : gpu_subgroup_sum(x);
    return across_subgroups(own, [](int a, int b) { return a + b; });
}

inline float simd_max(float x) {
    float own = GPU_LANES == 1 ? x : gpu_subgroup_max(x);
    return across_subgroups(own, [](float a, float b) { return fmax(a, b); });
}
