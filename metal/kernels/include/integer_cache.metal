// The layout of a q8 or q4 KV cache, and the rounding that its two attention kernels share.
//
// Entry   One token's key and value in one KV head. In q8 it is SIZE signed bytes of the key, SIZE
//         of the value, the key's scale and the value's. In q4 one run of SIZE bytes holds both,
//         with the key's code in the top five bits of each.
// Pool    [page number][KV head][32-bit word of an entry][64 positions]. So a word has four
//         dimensions of one token, and a uint4 is a block of four dimensions by four positions.
// BITS    8 for q8, and 4 for q4.
#include "hadamard.metal"
#include "softmax.metal"

namespace bonsai {

// The 32-bit words of an entry before its scales.
template <int BITS, int SIZE> constexpr uint code_words() {
    return SIZE * BITS / 16;
}

// A rotated query, rounded to signed bytes.
template <int SIZE> struct Query {
    uint codes[SIZE / 4];
    float scale;
};

// `factor` takes a peak to some level, and `scale` undoes that.
struct Scaling {
    float factor, scale;
};

// The scaling by the highest of 32 lanes' peaks. The lanes call this together.
inline Scaling peak_scaling(float own_peak, float level) {
    float peak = floored(simd_max(own_peak));
    return {peak == 0.0f ? 0.0f : precise::divide(level, peak), precise::divide(peak, level)};
}

// Rotates a head and rounds it to the low bytes of `codes`. Returns the scale.
// With 4 BITS a byte is the number of a cell, among 256 from -peak to peak.
template <int BITS, int SIZE>
inline float round_head(thread float *x, uint lane, thread uint *codes) {
    rotate_head<SIZE>(x, lane);
    float peak = 0.0f;
    UNROLL
    for (uint i = 0; i < SIZE / 32; i++) peak = fmax(peak, fabs(x[i]));
    Scaling scaling = peak_scaling(peak, BITS == 8 ? 127.0f : 128.0f);
    UNROLL
    for (uint i = 0; i < SIZE / 32; i++)
        codes[i] = BITS == 8 ? uint(int(rint(x[i] * scaling.factor)))
                             : uint(fmin(fmax(fma(x[i], scaling.factor, 128.0f), 0.0f), 255.0f));
    return scaling.scale;
}

// Here and below, lane l brings dimensions l, l + 32, ... of each head.
template <int SIZE> inline void store_query(thread float *x, uint lane, device Query<SIZE> *query) {
    uint codes[SIZE / 32];
    float scale = round_head<8, SIZE>(x, lane, codes);
    UNROLL
    for (uint i = 0; i < SIZE / 32; i++)
        ((device uchar *)query->codes)[32 * i + lane] = uchar(codes[i]);
    if (lane == 0) query->scale = scale;
}

// Writes an entry, and the index in the pool of each of its 16-bit words.
// `part` counts the KV heads of all the pages before this head's.
template <int BITS, int SIZE>
inline void store_entry(thread float *key, thread float *value, uint part, uint position, uint lane,
                        device ushort *entry, device uint *indexes) {
    constexpr uint CODES = code_words<BITS, SIZE>(), WORDS = CODES + 2;
    for (uint n = lane; n < 2 * WORDS; n += 32)
        indexes[n] = ((part * WORDS + n / 2) * 64 + position) * 2 + n % 2;
    uint keys[SIZE / 32], values[SIZE / 32];
    float key_scale = round_head<BITS, SIZE>(key, lane, keys);
    float value_scale = round_head<BITS, SIZE>(value, lane, values);
    device uchar *bytes = (device uchar *)entry + lane;
    UNROLL
    for (uint i = 0; i < SIZE / 32; i++) {
        bytes[32 * i] = uchar(BITS == 8 ? keys[i] : (keys[i] & 0xF8) | values[i] >> 5);
        if (BITS == 8) bytes[SIZE + 32 * i] = uchar(values[i]);
    }
    if (lane < 2) ((device float *)entry)[CODES + lane] = lane == 0 ? key_scale : value_scale;
}

// A KV head's part of a page.
struct IntegerPage {
    const device uint *keys;    // [four dimensions][position]
    const device uint4 *values; // [four dimensions][four positions]
    const device float *scales; // [key, value][position]
};

template <int BITS, int SIZE>
inline IntegerPage integer_page_at(const device ushort *pool, ulong part) {
    constexpr uint CODES = code_words<BITS, SIZE>();
    const device uint *words = (const device uint *)pool + part * 64 * (CODES + 2);
    return {words, (const device uint4 *)(words + 64 * (CODES - SIZE / 4)),
            (const device float *)(words + 64 * CODES)};
}

// A stored word as four signed bytes of a key. In q4 each is the middle of its cell.
template <int BITS> inline uint key_bytes(uint word) {
    return BITS == 8 ? word : (word & 0xF8F8F8F8u) ^ 0x84848484u;
}

// Dimensions 2 * pair and 2 * pair + 1 of a block of values, each as four positions' signed bytes.
template <int BITS> inline uint2 value_bytes(uint4 block, uint pair) {
    uint even = (block[0] >> 16 * pair & 0xFFFFu) | block[2] >> 16 * pair << 16;
    uint odd = (block[1] >> 16 * pair & 0xFFFFu) | block[3] >> 16 * pair << 16;
    uint2 bytes;
    UNROLL
    for (uint i = 0; i < 2; i++) {
        uint word = (even >> 8 * i & 0x00FF00FFu) | (odd >> 8 * i & 0x00FF00FFu) << 8;
        bytes[i] = BITS == 8 ? word : (word << 5 & 0xE0E0E0E0u) ^ 0x90909090u;
    }
    return bytes;
}

// The scales of a lane's two keys, and then of their values.
inline float4 scales_of(const thread IntegerPage &page, uint lane) {
    const device float *own = page.scales + lane;
    return float4(own[0], own[32], own[64], own[96]);
}

// Turns a query's dot products with a page into whole weights from 0 to 255, which take in the
// values' scales. Writes the 64 `weights`, and returns their scale.
template <typename Weight>
inline float weigh_dots(float2 dots, float4 scales, float query_scale, uint visible, uint lane,
                        threadgroup Weight *weights, thread Softmax *softmax) {
    // As fmas, these products cannot be fused with the subtraction of the peak.
    float2 scores = float2(fma(dots[0] * scales[0], query_scale, 0.0f),
                           fma(dots[1] * scales[1], query_scale, 0.0f));
    float2 own = weigh(scores, visible, lane, softmax);
    float low = own[0] * scales[2], high = own[1] * scales[3];
    Scaling scaling = peak_scaling(fmax(low, high), 255.0f);
    weights[lane] = Weight(rint(low * scaling.factor));
    weights[lane + 32] = Weight(rint(high * scaling.factor));
    return scaling.scale;
}

} // namespace bonsai
