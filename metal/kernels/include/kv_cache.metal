// The layout of an f16 KV cache, and float arithmetic on it. integer_cache.metal has q8 and q4.
//
// A layer's KV pool is [page number][KV head][keys, values].
//
// Keys    [16 bytes][64 positions]. A lane takes a key, so adjacent lanes make adjacent loads.
// Values  [position][lane][SIZE / 32]. Lane l takes dimensions l, l + 32, ..., which are stored
//         side by side, so that no sum crosses lanes.
#include "codes.metal"
#include "softmax.metal"

namespace bonsai {

// Writes a key or a value as an entry of SIZE words, and each word's index in the pool.
// `part` counts the KV heads of all the pages before this head's. Lane l brings x[l], x[l + 32],
// ...
template <int SIZE>
inline void store_halves(const thread float *x, bool is_value, uint part, uint position, uint lane,
                         device ushort *entry, device uint *indexes) {
    constexpr uint EACH = SIZE / 32;
    for (uint word = lane; word < SIZE; word += 32)
        indexes[word] = part * 128 * SIZE + (is_value ? (64 + position) * SIZE + word
                                                      : (word / 8 * 64 + position) * 8 + word % 8);
    uint codes[EACH];
    UNROLL
    for (uint i = 0; i < EACH; i++) codes[i] = as_type<ushort>(half(clipped(x[i])));
    device uint *twos = (device uint *)entry;
    UNROLL
    for (uint i = 0; i < EACH; i += 2) {
        if (is_value) {
            twos[(lane * EACH + i) / 2] = codes[i] | codes[i + 1] << 16;
            continue;
        }
        // Neighbours trade, so that the even lane has two dimensions of i and the odd two of i + 1.
        bool odd = lane % 2 == 1;
        uint theirs = simd_shuffle_xor(odd ? codes[i] : codes[i + 1], ushort(1));
        twos[16 * (i + lane % 2) + lane / 2] =
            odd ? theirs | codes[i + 1] << 16 : codes[i] | theirs << 16;
    }
}

// A KV head's part of a page.
template <int SIZE> struct Page {
    const device ushort *keys, *values;
};

template <int SIZE> inline Page<SIZE> page_at(const device ushort *pool, ulong part) {
    const device ushort *keys = pool + part * 128 * SIZE;
    return {keys, keys + 64 * SIZE};
}

// Loading and decoding are apart, so that a kernel can start many loads before it needs the first.

// 32 dimensions of one key.
struct Key {
    uint4 codes[4];
};

template <int SIZE>
inline void load(const thread Page<SIZE> &page, uint position, uint block, thread Key *key) {
    UNROLL
    for (uint i = 0; i < 4; i++)
        key->codes[i] = ((const device uint4 *)page.keys)[(4 * block + i) * 64 + position];
}

// Dimensions `i` to `i + 3` of a key, where 4 divides `i`.
inline float4 decode_four(const thread Key *key, uint i) {
    uint low = key->codes[i / 8][i / 2 % 4], high = key->codes[i / 8][i / 2 % 4 + 1];
    return float4(field<F16>(low, 0), field<F16>(low, 1), field<F16>(high, 0), field<F16>(high, 1));
}

// A lane's dimensions of one value. The alignment lets the compiler join the loads of neighbours.
template <int SIZE> struct alignas(SIZE % 128 == 0 ? 8 : 4) Value {
    uint codes[SIZE / 64];
};

template <int SIZE>
inline void load(const thread Page<SIZE> &page, uint position, uint lane,
                 thread Value<SIZE> *value) {
    UNROLL
    for (uint i = 0; i < SIZE / 64; i++)
        value->codes[i] = ((const device Value<SIZE> *)page.values)[32 * position + lane].codes[i];
}

// A lane's dimension `i` of four values.
template <int SIZE> inline float4 decode_four(const thread Value<SIZE> *at, uint i) {
    return float4(field<F16>(at[0].codes[i / 2], i % 2), field<F16>(at[1].codes[i / 2], i % 2),
                  field<F16>(at[2].codes[i / 2], i % 2), field<F16>(at[3].codes[i / 2], i % 2));
}

// Puts a lane's two weights among its query's 64, where every lane will read them.
inline void share_weights(float2 own, uint lane, threadgroup float *weights) {
    weights[lane] = own[0];
    weights[lane + 32] = own[1];
}

// Adds four keys' values, given as [dimension], to results [query][dimension].
template <int COUNT, int EACH>
inline void add_values(const threadgroup float4 *weights, const thread float4 *values,
                       thread float *results) {
    UNROLL
    for (uint q = 0; q < COUNT; q++) {
        float4 four = weights[16 * q];
        UNROLL
        for (uint i = 0; i < EACH; i++)
            results[q * EACH + i] = chain(four, values[i], results[q * EACH + i]);
    }
}

} // namespace bonsai
