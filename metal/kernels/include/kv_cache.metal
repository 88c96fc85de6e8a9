// The KV cache's layout, and how keys and values are encoded in it.
//
// A layer's KV pool is [page number][KV head][key codes, key scales, value codes, value scales].
//
// Keys    Codes are [16 bytes][64 positions] and scales [32 dimensions][64 positions]. A lane takes
//         a key, so adjacent lanes make adjacent 16-byte loads.
// Values  Codes are [position][lane][SIZE / 32] and scales [position][SIZE / 32]. Lane l takes
//         dimensions l, l + 32, ..., which are stored side by side.
//
// QTYPE is F16, which has no scales, INT8 or INT4.
#include "codes.metal"
#include "common.metal"

namespace bonsai {

// The 16-bit words that hold the codes of one head's key or value.
template <int QTYPE, int SIZE> constexpr uint code_words() {
    return SIZE * bits(QTYPE) / 16;
}

template <int QTYPE, int SIZE> constexpr uint head_words() {
    return code_words<QTYPE, SIZE>() + (QTYPE == F16 ? 0 : SIZE / 32);
}

// The index, within a head's share of a page, of one word of a position's key or value.
template <int QTYPE, int SIZE> inline uint word_index(bool is_value, uint position, uint word) {
    constexpr uint CODES = code_words<QTYPE, SIZE>(), ALL = head_words<QTYPE, SIZE>();
    if (!is_value)
        return word < CODES ? (word / 8 * 64 + position) * 8 + word % 8 : word * 64 + position;
    return 64 * ALL +
           (word < CODES ? position * CODES + word : 63 * CODES + position * (ALL - CODES) + word);
}

// The integer that holds two codes.
template <int QTYPE> struct Two {
    typedef uint Codes;
};
template <> struct Two<INT8> {
    typedef ushort Codes;
};
template <> struct Two<INT4> {
    typedef uchar Codes;
};

// The alignment lets the compiler join the loads of neighbours.
template <typename T, int COUNT> struct alignas(sizeof(T) * (COUNT % 2 == 0 ? 2 : 1)) Adjacent {
    T at[COUNT];
};

// A KV head's share of a page.
template <int QTYPE, int SIZE> struct Page {
    const device ushort *keys, *values;
};

template <int QTYPE, int SIZE>
inline Page<QTYPE, SIZE> page_at(const device ushort *pool, ulong index) {
    const device ushort *keys = pool + index * 128 * head_words<QTYPE, SIZE>();
    return {keys, keys + 64 * head_words<QTYPE, SIZE>()};
}

// Loading and decoding are apart, so that a kernel can start many loads before it needs the first.

// 32 dimensions of one key.
template <int QTYPE> struct Key {
    uint4 codes[bits(QTYPE) / 4];
    ushort scale;
};

template <int QTYPE, int SIZE>
inline void load(const thread Page<QTYPE, SIZE> &page, uint position, uint block,
                 thread Key<QTYPE> *key) {
    constexpr uint COUNT = bits(QTYPE) / 4;
    UNROLL
    for (uint i = 0; i < COUNT; i++)
        key->codes[i] = ((const device uint4 *)page.keys)[(block * COUNT + i) * 64 + position];
    if (QTYPE != F16) key->scale = page.keys[(code_words<QTYPE, SIZE>() + block) * 64 + position];
}

template <int QTYPE> inline float decode(const thread Key<QTYPE> *key, uint i) {
    uint word = i / fields(QTYPE);
    float code = field<QTYPE>(key->codes[word / 4][word % 4], i % fields(QTYPE));
    return QTYPE == F16 ? code : field<F16>(key->scale, 0) * code;
}

// A lane's dimensions of one value.
template <int QTYPE, int SIZE> struct Value {
    uint codes[SIZE / 64], scales[SIZE / 64];
};

template <int QTYPE, int SIZE>
inline void load(const thread Page<QTYPE, SIZE> &page, uint position, uint lane,
                 thread Value<QTYPE, SIZE> *value) {
    typedef Adjacent<typename Two<QTYPE>::Codes, SIZE / 64> Codes;
    typedef Adjacent<uint, SIZE / 64> Scales;
    const device ushort *scales = page.values + 64 * code_words<QTYPE, SIZE>();
    UNROLL
    for (uint i = 0; i < SIZE / 64; i++) {
        value->codes[i] = ((const device Codes *)page.values)[32 * position + lane].at[i];
        if (QTYPE != F16) value->scales[i] = ((const device Scales *)scales)[position].at[i];
    }
}

template <int QTYPE, int SIZE> inline float decode(const thread Value<QTYPE, SIZE> *value, uint i) {
    float code = field<QTYPE>(value->codes[i / 2], i % 2);
    return QTYPE == F16 ? code : field<F16>(value->scales[i / 2], i % 2) * code;
}

// Returns a lane's code, and writes the scale of the 32 lanes, which call this together.
template <int QTYPE> inline uint encode(float x, uint lane, device ushort *scale) {
    x = fmin(fmax(x, -65504.0f), 65504.0f);
    if (QTYPE == F16) return as_type<ushort>(half(x));
    float high = simd_max(x), low = -simd_max(-x), level = QTYPE == INT8 ? 127.0f : -8.0f;
    float peak = QTYPE == INT8 ? fmax(high, -low) : (high > -low ? high : low);
    if (lane == 0)
        *scale = as_type<ushort>(half(vanishes(peak) ? 0.0f : precise::divide(peak, level)));
    float code = rint(x * (vanishes(peak) ? 0.0f : precise::divide(level, peak)));
    return uint(QTYPE == INT8 ? code + 128.0f : fmin(code, 7.0f) + 8.0f);
}

} // namespace bonsai
