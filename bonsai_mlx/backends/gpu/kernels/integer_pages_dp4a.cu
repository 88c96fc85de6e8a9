// integer_pages.metal with int8 dot products.
namespace bonsai {

typedef uint Four;
typedef uchar Element;
typedef int Dot;

inline Four unpacked(uint word) {
    return word;
}

template <bool UNSIGNED> inline Dot add_dot(Four a, Four b, Dot sum) {
    return dot4<UNSIGNED>(a, b, sum);
}

} // namespace bonsai

#include "integer_pages.metal"
