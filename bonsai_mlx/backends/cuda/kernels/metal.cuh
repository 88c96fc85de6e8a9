// Defines as much of Metal as the kernels use, in CUDA. Compile it with -default-device.
#include <ptx.cuh>

typedef unsigned char uchar;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long long ulong;
typedef int int32_t;

template <typename To, typename From> inline To as_type(From from) {
    static_assert(sizeof(To) == sizeof(From), "as_type keeps the size");
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// Only for storage: the kernels do no arithmetic in half.
struct half {
    ushort bits;
    half() = default;
    explicit half(float x) : bits(ptx::float_to_half(x)) {}
    explicit operator float() const { return ptx::half_to_float(bits); }
};
typedef half float16_t;

// CUDA's own vectors cannot be indexed.
template <typename T, int N> struct alignas(sizeof(T) * N) Vector {
    T at[N];
    Vector() = default;
    explicit Vector(T x) {
        for (int i = 0; i < N; i++) at[i] = x;
    }
    Vector(T x, T y) : at{x, y} {}
    Vector(T x, T y, T z, T w) : at{x, y, z, w} {}
    Vector(Vector<T, 2> a, Vector<T, 2> b) : at{a[0], a[1], b[0], b[1]} {}
    T &operator[](uint i) { return at[i]; }
    T operator[](uint i) const { return at[i]; }
    void operator+=(Vector other) {
        for (int i = 0; i < N; i++) at[i] += other[i];
    }
};
#define float2 Vector<float, 2>
#define float4 Vector<float, 4>
#define half4 Vector<half, 4>
#define uint2 Vector<uint, 2>
#define uint4 Vector<uint, 4>

// An input's shape, which is passed by value.
struct Shape {
    int at[4];
    int operator[](uint i) const { return at[i]; }
};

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

enum class mem_flags { mem_threadgroup };
inline void threadgroup_barrier(mem_flags) {
    __syncthreads();
}

struct simd_vote {
    typedef uint vote_t;
};
inline uint simd_ballot(bool x) {
    return __ballot_sync(~0u, x);
}
template <typename T> inline T simd_broadcast(T x, ushort lane) {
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

// Apple's matrix unit, by shuffles: slow, and here only so that a card can test gemm.metal.
struct simdgroup_float8x8 {
    float elements[2];
    float *thread_elements() { return elements; }
};

inline void simdgroup_multiply_accumulate(simdgroup_float8x8 &d, simdgroup_float8x8 a,
                                          simdgroup_float8x8 b, simdgroup_float8x8 c) {
    uint lane = threadIdx.x % 32; // Bits 4, 2 and 1 give its row, and 3 and 0 its columns.
#pragma unroll
    for (uint k = 0; k < 8; k++) {
        float left = __shfl_sync(~0u, a.elements[k % 2], (lane & 22) | k / 4 * 8 | k / 2 % 2);
        for (uint e = 0; e < 2; e++) {
            float right = __shfl_sync(~0u, b.elements[e], (lane & 9) | k / 4 * 16 | k % 4 * 2);
            c.elements[e] = fma(left, right, c.elements[e]);
        }
    }
    d = c;
}

// For launch bounds: 384 leave each thread 168 registers. Told nothing, ptxas spills to fit more.
#define RESIDENT_THREADS (__CUDA_ARCH__ >= 1000 ? 256 : 384)

#define device
#define threadgroup
#define thread
#define constant
#define INFINITY as_type<float>(0x7F800000)
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
