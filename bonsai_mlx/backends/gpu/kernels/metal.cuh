// Metal's types and keywords, as far as the kernels use them, in plain C++ for CUDA and Vulkan.
//
// A device's own header includes this one, and adds Metal's functions.

typedef unsigned char uchar;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long long ulong;
typedef int int32_t;

// The device's header also defines these.
inline uint thread_index();
inline ushort float_to_half(float x);
inline float half_to_float(ushort bits);
template <typename T> inline T simd_shuffle(T x, ushort lane);
// Adds the dot product of four bytes to `sum`. Those of b are signed; those of a may be UNSIGNED.
template <bool UNSIGNED> inline int dot4(uint a, uint b, int sum);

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
    explicit half(float x) : bits(float_to_half(x)) {}
    explicit operator float() const { return half_to_float(bits); }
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

enum class mem_flags { mem_threadgroup };

struct simd_vote {
    typedef uint vote_t;
};

template <typename T> inline T simd_broadcast(T x, ushort lane) {
    return simd_shuffle(x, lane);
}

// Apple's matrix unit, by shuffles: slow, and here only so that other GPUs can test gemm.metal.
struct simdgroup_float8x8 {
    float elements[2];
    float *thread_elements() { return elements; }
};

inline void simdgroup_multiply_accumulate(simdgroup_float8x8 &d, simdgroup_float8x8 a,
                                          simdgroup_float8x8 b, simdgroup_float8x8 c) {
    uint lane = thread_index() % 32; // Bits 4, 2 and 1 give its row, and 3 and 0 its columns.
#pragma unroll
    for (uint k = 0; k < 8; k++) {
        float left = simd_shuffle(a.elements[k % 2], (lane & 22) | k / 4 * 8 | k / 2 % 2);
        for (uint e = 0; e < 2; e++) {
            float right = simd_shuffle(b.elements[e], (lane & 9) | k / 4 * 16 | k % 4 * 2);
            c.elements[e] = fma(left, right, c.elements[e]);
        }
    }
    d = c;
}

#define device
#define threadgroup
#define thread
#define constant
#define INFINITY as_type<float>(0x7F800000)
