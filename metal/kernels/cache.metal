// A layer's KV pool is [page][KV head][keys, values] of 16-bit words. Keys are [word][64 positions]
// and values [64 positions][word], so that adjacent lanes read adjacent words in both products.
//
// With BITS = 16 a head's words are halves. With 8 or 4 they are its signed codes, lowest first,
// and then a half scale for each 32.
namespace bonsai {

template <int BITS, int SIZE> inline uint head_words() {
    return SIZE * BITS / 16 + (BITS == 16 ? 0 : SIZE / 32);
}

// Element `i` of the head whose words start at `head` and lie `stride` apart.
template <int BITS, int SIZE>
inline float cached(const device uint16_t *head, uint stride, uint i) {
    constexpr uint EACH = 16 / BITS;
    uint16_t word = head[i / EACH * stride];
    if (BITS == 16) return float(as_type<half>(word));
    int code = as_type<int>(uint(word) << (32 - BITS - i % EACH * BITS)) >> (32 - BITS);
    return float(as_type<half>(head[(SIZE / EACH + i / 32) * stride])) * float(code);
}

// Writes elements 32 * group onwards of a head. The 32 lanes call this together.
template <int BITS, int SIZE>
inline void encode(float x, uint group, uint lane, device uint16_t *head) {
    constexpr uint EACH = 16 / BITS;
    x = fmin(fmax(x, -65504.0f), 65504.0f);
    if (BITS == 16) {
        head[32 * group + lane] = as_type<uint16_t>(half(x));
        return;
    }
    float high = simd_max(x), low = -simd_max(-x), level = BITS == 8 ? 127.0f : -8.0f;
    float peak = BITS == 8 ? fmax(high, -low) : (high > -low ? high : low);
    bool vanishing = fabs(peak) < 8.67361738e-19f; // 2^-60
    float code = rint(x * (vanishing ? 0.0f : precise::divide(level, peak)));
    uint word = (uint(int(fmin(code, BITS == 8 ? 127.0f : 7.0f))) & ((1u << BITS) - 1))
                << (lane % EACH * BITS);
    for (ushort distance = 1; distance < EACH; distance *= 2)
        word |= simd_shuffle_xor(word, distance);
    if (lane % EACH == 0) head[(32 * group + lane) / EACH] = uint16_t(word);
    half scale = half(vanishing ? 0.0f : precise::divide(peak, level));
    if (lane == 0) head[SIZE / EACH + group] = as_type<uint16_t>(scale);
}

} // namespace bonsai
