// Bytes as floats, for a GPU with no int8 dot product. Sums of their products stay below 2^24 in
// attention, so they are exact in any order.
#include "codes.metal"
#include "common.metal"

namespace bonsai {

template <bool UNSIGNED> inline float byte_of(uint word, uint i) {
    return UNSIGNED ? float(word >> 8 * i & 255) : field<INT8>(word ^ 0x80808080u, i);
}

template <bool UNSIGNED> inline float4 bytes_of(uint word) {
    return float4(byte_of<UNSIGNED>(word, 0), byte_of<UNSIGNED>(word, 1),
                  byte_of<UNSIGNED>(word, 2), byte_of<UNSIGNED>(word, 3));
}

} // namespace bonsai
