// Packed weights as operands of four signed bytes, for int8 dot products and matrix units.
//
// An operand takes the same field from each byte of a word, so it costs a shift and one logic
// operation. The activations come in that order too: see groups.metal. The field is moved to the
// top of its byte, and the scale takes the resulting power of two out again, which is exact.
#include "matrix.metal"

namespace bonsai {

constexpr uint operands_in_word(int qtype) {
    return 8 / field_bits(qtype);
}

// Written in the form that compilers recognize as one instruction.
inline uint circular_shift_left(uint word, uint count) {
    return (word << (count & 31)) | (word >> ((0u - count) & 31));
}

template <int QTYPE> inline uint operand(uint word, uint negative, uint n) {
    if (QTYPE == BINARY) return ((word << (7 - n)) & 0x80808080u) ^ 0xC0C0C0C0u;
    if (QTYPE == TERNARY)
        return ((negative << (7 - n)) & 0x80808080u) |
               (circular_shift_left(word, 6 - n) & 0x40404040u);
    return (QTYPE == INT4 ? (word << (4 - 4 * n)) & 0xF0F0F0F0u : word) ^ 0x80808080u;
}

// A sum that starts from these bits ends as the float 12582912 + sum, and needs no conversion.
enum { BIAS = 0x4B400000 };

// Adds scale * dot * factor to a run's sum, rounding as the specification does.
template <int QTYPE> inline float add_group(float sum, int biased, float scale, float factor) {
    float per_unit = scale * (QTYPE <= TERNARY ? 1.0f / 64 : QTYPE == INT4 ? 1.0f / 16 : 1.0f);
    return fma(fma(as_type<float>(biased), per_unit, -12582912.0f * per_unit), factor, sum);
}

} // namespace bonsai
