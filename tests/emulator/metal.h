// A stand-in for Metal's library. It declares only what the kernels are allowed to use, so that
// anything else, such as exp or a float simd_sum, fails to compile.
//
// It is read in two ways: as C++, to run, and as C++ for OpenCL, whose address spaces are real.
#ifdef __OPENCL_CPP_VERSION__
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define device __global
#define threadgroup __local
#define thread __private
#define BODY(...) ;
#else
typedef _Float16 half;
#define device
#define threadgroup
#define thread
#define constant const
#define BODY(...) {__VA_ARGS__}
#endif

typedef signed char int8_t;
typedef unsigned char uchar;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long ulong;
typedef int int32_t;
typedef half float16_t;

template <typename T, int N> using vec = T __attribute__((ext_vector_type(N)));
typedef vec<int8_t, 4> char4;
typedef vec<float, 2> float2;
typedef vec<float, 4> float4;
typedef vec<half, 4> half4;
typedef vec<uint, 2> uint2;
typedef vec<uint, 3> uint3;
typedef vec<uint, 4> uint4;

// Constructors take one float for all elements, one for each, or two halves of a vector.
inline float2 make2(float x) BODY(return float2{x, x};)
inline float2 make2(float x, float y) BODY(return float2{x, y};)
inline float4 make4(float x) BODY(return float4{x, x, x, x};)
inline float4 make4(float x, float y, float z, float w) BODY(return float4{x, y, z, w};)
inline float4 make4(float2 a, float2 b) BODY(return float4{a[0], a[1], b[0], b[1]};)
#define float2(...) make2(__VA_ARGS__)
#define float4(...) make4(__VA_ARGS__)

// With COUNTING, counters.c is told of each piece of arithmetic. Clang tells it of each load.
#ifdef COUNTING
extern "C" void count_arithmetic(int matrix);
#else
#define count_arithmetic(matrix)
#endif

#define INFINITY __builtin_inff()

template <typename To, typename From> To as_type(From x) BODY(return __builtin_bit_cast(To, x);)
inline float fma(float a, float b, float c) BODY(count_arithmetic(0); return __builtin_fmaf(a, b, c);)
inline float fabs(float x) BODY(return __builtin_fabsf(x);)
inline float fmax(float a, float b) BODY(return a > b ? a : b;)
inline float fmin(float a, float b) BODY(return a < b ? a : b;)
inline float rint(float x) BODY(return __builtin_rintf(x);)
template <typename T> T min(T a, T b) BODY(return a < b ? a : b;)
template <typename T> T max(T a, T b) BODY(return a > b ? a : b;)
inline uint popcount(uint x) BODY(return __builtin_popcount(x);)
namespace precise {
inline float divide(float a, float b) BODY(return a / b;)
inline float sqrt(float x) BODY(return __builtin_sqrtf(x);)
}

#define HERE int line = __builtin_LINE()
enum class mem_flags { mem_threadgroup };
struct simd_vote { typedef ulong vote_t; };

inline void threadgroup_barrier(mem_flags, HERE) BODY(barrier(line);)
template <typename T> T simd_broadcast(T x, ushort lane, HERE) BODY(
    return as_type<T>(lanes_broadcast(as_type<uint>(x), lane, line));)
template <typename T> T simd_shuffle_xor(T x, ushort mask, HERE) BODY(
    return shuffled(x, running_lane ^ mask, line);)
template <typename T> T simd_shuffle_up(T x, ushort delta, HERE) BODY(
    return shuffled(x, running_lane < delta ? running_lane : running_lane - delta, line);)
inline float simd_max(float x, HERE) BODY(return lanes_max(x, line);)
int simd_sum(float) = delete;
inline int simd_sum(int x, HERE) BODY(return lanes_sum(x, line);)
inline ulong simd_ballot(bool x, HERE) BODY(return lanes_sum(uint(x) << running_lane, line);)

struct simdgroup_float8x8 {
    float elements[2];
    thread float *thread_elements() thread BODY(return elements;)
};

typedef thread simdgroup_float8x8 &Operand;
inline void simdgroup_multiply_accumulate(Operand d, Operand a, Operand b, Operand c, HERE) BODY(
    count_arithmetic(1);
    lanes_multiply_8x8(d.elements, a.elements, b.elements, c.elements, line);)
