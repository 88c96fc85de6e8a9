// Every instruction that we write by hand. The emulator has a stand-in for this file.
namespace ptx {

inline float half_to_float(unsigned short bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

inline unsigned short float_to_half(float x) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

// c plus the dot product of four unsigned bytes in a with four signed bytes in b.
inline int dp4a_unsigned(unsigned a, unsigned b, int c) {
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
    return c;
}

#if __CUDA_ARCH__ >= 800
#define MMA(B_TYPE)                                                                                \
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8." B_TYPE ".s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, "   \
        "{%8,%9}, {%0,%1,%2,%3};"                                                                  \
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])                                           \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
#else
#define MMA(B_TYPE)                                                                                \
    _Pragma("unroll") for (int i = 0; i < 4; i++) asm(                                             \
        "mma.sync.aligned.m8n8k16.row.col.s32.s8." B_TYPE ".s32 {%0,%1}, {%2}, {%3}, {%0,%1};" :   \
        "+r"(c[i % 2 * 2]), "+r"(c[i % 2 * 2 + 1]) : "r"(a[i]), "r"(b[i / 2]))
#endif

// c += a @ b on bytes, 16 x 32 by 32 x 8. Those of a are signed, and those of b may be UNSIGNED.
// For lane 4g + t, a[0] and a[2] are two operands of row g, a[1] and a[3] of row g + 8, and b of
// column g. c[0] and c[1] are columns 2t and 2t + 1 of row g, and c[2] and c[3] of row g + 8.
template <bool UNSIGNED = false> inline void mma(int *c, const unsigned *a, const unsigned *b) {
    if (UNSIGNED) {
        MMA("u8");
    } else {
        MMA("s8");
    }
}

// Starts a copy of 4, 8 or 16 bytes from device memory to shared memory.
template <typename T> inline void start_copy(T *to, const T *from) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;"
                 :
                 : "r"(unsigned(__cvta_generic_to_shared(to))), "l"(__cvta_generic_to_global(from)),
                   "n"(sizeof(T))
                 : "memory");
#else
    *to = *from;
#endif
}

// Waits for this thread's own copies.
inline void finish_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" : : : "memory");
#endif
}

} // namespace ptx
