// A stand-in for what NVRTC declares by itself, and for the product's ptx.cuh.
#define __global__
#define __launch_bounds__(threads, blocks)
#define __shared__ static __attribute__((section("shared")))
#define memcpy __builtin_memcpy

struct uint3 { unsigned x, y, z; };

// From runtime.c.
extern "C" struct Place { uint3 group, grid; unsigned threads, index; } here;

#define threadIdx (uint3{here.index, 0, 0})
#define blockIdx here.group

// Every lane must take part.
inline int line_for(unsigned mask, int line = __builtin_LINE()) {
    if (mask != ~0u) __builtin_trap();
    return line;
}

inline void __syncthreads() { barrier(1); }
template <typename T> T __shfl_sync(unsigned mask, T x, int lane) { return shuffled(x, lane % 32, line_for(mask)); }
template <typename T> T __shfl_xor_sync(unsigned mask, T x, int bits) { return shuffled(x, running_lane ^ bits, line_for(mask)); }
template <typename T> T __shfl_up_sync(unsigned mask, T x, unsigned delta) {
    return shuffled(x, running_lane < delta ? running_lane : running_lane - delta, line_for(mask));
}
inline unsigned __ballot_sync(unsigned mask, int x) { return lanes_sum(unsigned(x != 0) << running_lane, line_for(mask)); }
#if __CUDA_ARCH__ >= 800
inline int __reduce_add_sync(unsigned mask, int x) { return lanes_sum(x, line_for(mask)); }
inline int __reduce_max_sync(unsigned mask, int x) { return lanes_max_integer(x, line_for(mask)); }
#endif

inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float fabs(float x) { return __builtin_fabsf(x); }
inline float fmax(float a, float b) { return a > b ? a : b; }
inline float fmin(float a, float b) { return a < b ? a : b; }
inline float rint(float x) { return __builtin_rintf(x); }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fsqrt_rn(float x) { return __builtin_sqrtf(x); }
inline unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __dp4a(int a, int b, int c) {
    return c + (signed char)a * (signed char)b + (signed char)(a >> 8) * (signed char)(b >> 8) +
           (signed char)(a >> 16) * (signed char)(b >> 16) + (a >> 24) * (b >> 24);
}

namespace ptx {

inline float half_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short float_to_half(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }

inline int dp4a_unsigned(unsigned a, unsigned b, int c) {
    for (int shift = 0; shift < 32; shift += 8) c += (unsigned char)(a >> shift) * (signed char)(b >> shift);
    return c;
}

template <bool UNSIGNED = false> void mma(int *c, const unsigned *a, const unsigned *b) {
    lanes_multiply_16x8(c, a, b, UNSIGNED, __LINE__);
}

// A copy spoils its target at once and lands only at the wait, so a missing wait or barrier shows.
static struct { void *to; const void *from; unsigned size; } copies[256][64];
static unsigned started[256];

template <typename T> void start_copy(T *to, const T *from) {
    static_assert(sizeof(T) == 4 || sizeof(T) == 8 || sizeof(T) == 16);
    if (((unsigned long)to | (unsigned long)from) % sizeof(T)) __builtin_trap();
    __builtin_memset(to, 0x7B, sizeof(T));
    copies[here.index][started[here.index]++] = {to, from, sizeof(T)};
}

inline void finish_copies() {
    for (unsigned &n = started[here.index]; n > 0; n--) {
        auto copy = copies[here.index][n - 1];
        memcpy(copy.to, copy.from, copy.size);
    }
}

} // namespace ptx
