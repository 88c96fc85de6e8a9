// The kernels are written once, over vectors of WIDTH bytes, and compiled once for each tier.
//
// A tier defines WIDTH, REGISTERS and TARGET, includes this file, defines the primitives declared
// here, and then includes all.h.
#pragma once

#include <string.h>

#include "../ops.h"

#define KERNEL static TARGET
// Counts that reach these functions are constants, so their loops unroll into registers.
#define INLINE static inline __attribute__((always_inline)) TARGET
#define UNROLL _Pragma("GCC unroll 16")
#define UNROLL_BY_4 _Pragma("GCC unroll 4")
#define NO_UNROLL _Pragma("GCC unroll 1")

#ifndef INT8_ZERO
#define INT8_ZERO 0 // What dot_bytes gets for a weight of 0. Then the bytes are signed.
#endif

enum { LANES = WIDTH / 4 };

typedef float vfloat __attribute__((vector_size(WIDTH)));
typedef int32_t vint __attribute__((vector_size(WIDTH)));
typedef uint32_t vuint __attribute__((vector_size(WIDTH)));
typedef uint16_t vshort __attribute__((vector_size(WIDTH)));
typedef uint8_t vbyte __attribute__((vector_size(WIDTH)));

INLINE vfloat fused(vfloat a, vfloat b, vfloat c); // a * b + c, rounded once
INLINE vfloat maximum(vfloat a, vfloat b);
INLINE vfloat load_halves(const half *from);
INLINE vfloat load_bfloats(const uint16_t *from);
INLINE void store_halves(half *to, vfloat v); // Rounds to nearest even; |v| <= 65504.

INLINE vbyte look_up(const uint8_t table[16], vbyte nibbles);

// These interleave the low (upper = 0) or high halves of each 16 bytes of a and b.
INLINE vbyte zip_bytes(vbyte a, vbyte b, int upper);
INLINE vshort zip_shorts(vshort a, vshort b, int upper);
INLINE vshort join_digits(vbyte low, vbyte high, int upper); // low + 32 * high, in zip order

// Each 32-bit lane adds the dot product of its four bytes with a word of x. For codes below 16, a
// tier may keep up to eight such sums in a form of its own until dot_small_total.
INLINE vint dot_bytes(vint sum, vbyte weights, const group *x, int word);
INLINE vint dot_small(vint sum, vbyte codes, const group *x, int word);
INLINE vint dot_small_total(vint sum);

// Attention's integer product: each lane adds the dot product of its codes with a row's word.
//
// Both hold two signed 16-bit numbers, unless the tier defines CODE_OFFSET(row_is_signed). Then
// they hold four bytes. The offset is 0 if the instruction takes signed codes, and 128 if unsigned.
INLINE vint dot_word(vint sum, vint codes, int32_t word, bool row_is_signed);

static inline int32_t word_of(const group *x, int word) {
    int32_t four;
    memcpy(&four, x->values + 4 * word, sizeof four);
    return four;
}
