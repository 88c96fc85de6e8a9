// integer_pages.metal in ordinary float arithmetic, since Apple's GPUs have no int8 dot product.
#include "byte_floats.metal"

namespace bonsai {

typedef float4 Four;
typedef float Element, Dot;

inline Four unpacked(uint word) {
    return bytes_of<false>(word);
}

template <bool UNSIGNED> inline Dot add_dot(Four a, Four b, Dot sum) {
    return chain(a, b, sum);
}

} // namespace bonsai

#include "integer_pages.metal"
