// A dense matrix, which may be an embedding or a head: [32-row tile][column][row].
namespace bonsai {

// KIND is 0 for float16, 1 for bfloat16 and 2 for float32.
template <int KIND, int COLUMNS>
inline float dense_weight(const device uint16_t *weights, uint row, uint column) {
    ulong at = (ulong(row / 32) * COLUMNS + column) * 32 + row % 32;
    if (KIND == 2) return ((const device float *)weights)[at];
    return KIND == 1 ? as_type<float>(uint(weights[at]) << 16) : float(as_type<half>(weights[at]));
}

} // namespace bonsai
