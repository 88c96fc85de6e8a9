// The formats of activations on their way into a matrix product. A Group holds 32 of them.
//
// The kernel that produces activations writes only the format that the product will read.
// backends/gpu/activations.py encodes the same formats on the host.
#include "common.metal"

namespace bonsai {

enum { FLOATS, HALVES, PLANES, BYTES_FOR_BITS, BYTES_FOR_NIBBLES, BYTES };

// The BYTES formats are for int8 dot products. Each four values meet the same field in the four
// bytes of a word of weights, so their order depends on how many fields a byte has.
template <int FORMAT> struct Group {
    uchar values[32];
    float scale;
    int sum;
};

template <> struct Group<FLOATS> {
    float values[32];
};

template <> struct Group<HALVES> {
    half values[32]; // Whole numbers within +-127.
    float scale;
    int sum;
};

template <> struct Group<PLANES> {
    uint planes[8]; // Bit i of plane p is bit p of value i, in two's complement.
    float scale;
    int sum;
};

// Rounds a lane's activation to int8, and writes the group's scale and sum. The result is an
// integer, so that nothing depends on whether `rint` keeps the sign of a zero.
template <int FORMAT> inline int quantize(float x, uint lane, device Group<FORMAT> *group) {
    float peak = simd_max(fabs(x));
    int value = int(rint(x * (vanishes(peak) ? 0.0f : precise::divide(127.0f, peak))));
    int sum = simd_sum(value);
    if (lane == 0) {
        group->scale = vanishes(peak) ? 0.0f : precise::divide(peak, 127.0f);
        group->sum = sum;
    }
    return value;
}

// Each `emit` writes one Group. A SIMD group's 32 lanes call it together, with an activation each.
template <int FORMAT> inline void emit(float x, uint lane, device Group<FORMAT> *group) {
    constexpr uint EACH = FORMAT == BYTES_FOR_BITS ? 8 : FORMAT == BYTES_FOR_NIBBLES ? 2 : 1;
    uint four = lane / (4 * EACH) * EACH + lane % EACH;
    group->values[4 * four + lane / EACH % 4] = uchar(quantize(x, lane, group));
}

inline void emit(float x, uint lane, device Group<FLOATS> *group) {
    group->values[lane] = x;
}

inline void emit(float x, uint lane, device Group<HALVES> *group) {
    group->values[lane] = half(float(quantize(x, lane, group)));
}

inline void emit(float x, uint lane, device Group<PLANES> *group) {
    uint whole = uint(quantize(x, lane, group)), mine = 0;
    UNROLL
    for (uint p = 0; p < 8; p++) {
        uint plane = uint(simd_vote::vote_t(simd_ballot((whole & (1u << p)) != 0)));
        mine = lane == p ? plane : mine;
    }
    if (lane < 8) group->planes[lane] = mine;
}

} // namespace bonsai
