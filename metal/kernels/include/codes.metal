// Quant types, and how a 32-bit word holds weights or halves: in fields, lowest first.
namespace bonsai {

// BINARY: a set bit is +1. TERNARY: a word marks the nonzero weights, and a second the negative.
// INT4 and INT8 are stored plus 8 and plus 128.
enum { BINARY, TERNARY, INT4, INT8, F16, BF16, F32 };

// The bits in one number, which is also the count of words in a group of 32 numbers.
constexpr uint bits(int qtype) {
    return qtype <= F16 ? 1u << qtype : qtype == BF16 ? 16 : 32;
}

constexpr uint field_bits(int qtype) {
    return qtype == TERNARY ? 1 : bits(qtype);
}

constexpr uint fields(int qtype) {
    return 32 / field_bits(qtype);
}

// Returns field `i` of a word, before scaling. Shifts are slow, and a constant `i` needs none.
template <int QTYPE> inline float field(uint word, uint i, uint negative = 0) {
    uint unit = 1u << (i * field_bits(QTYPE));
    uint masked = word & unit * (~0u >> (32 - field_bits(QTYPE)));
    if (QTYPE == BINARY) return masked != 0 ? 1.0f : -1.0f;
    if (QTYPE == TERNARY) return (negative & unit) != 0 ? -1.0f : masked != 0 ? 1.0f : 0.0f;
    if (QTYPE == INT4 || QTYPE == INT8) {
        float per_unit = as_type<float>((127 - i * field_bits(QTYPE)) << 23);
        return fma(float(masked), per_unit, QTYPE == INT4 ? -8.0f : -128.0f);
    }
    if (QTYPE == F16) return float(as_type<half>(ushort(word >> (16 * i))));
    return as_type<float>(QTYPE == BF16 && i == 0 ? word << 16 : masked);
}

} // namespace bonsai
