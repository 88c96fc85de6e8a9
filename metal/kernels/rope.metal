// Head norms and RoPE. It writes scaled queries, and keys and values as cache.metal encodes them:
// `entries` is [token][KV head][key, value][word], which one scatter then puts at `places`.
//
// Grid    (32 for each head of q, k and v, tokens). Lane l holds elements l, l + 32, ...
//         SIZE is a multiple of 64. Only the first ROTARY elements turn.
// GATED   Each query is followed by its gate, which attention reads later.
#include "cache.metal"

template <int HEADS, int KV_HEADS, int SIZE, int KIND, int GATED, int ROTARY, int NORMS,
          int EPSILON>
[[kernel]] void rope(const device float *qkv, const device float *q_gain,
                     const device float *k_gain, const device float *rotations,
                     const device int32_t *table, const constant int *table_shape,
                     device float *queries, device uint16_t *entries, device uint32_t *places,
                     uint3 thread_position_in_grid [[thread_position_in_grid]]) {
    using namespace bonsai;
    typedef typename Two<KIND>::Codes Codes;
    constexpr uint EACH = SIZE / 32, WORDS = head_words<KIND, SIZE>();
    constexpr uint HALF = ROTARY / 2, TURNING = (ROTARY + 31) / 32, GATES = GATED * HEADS;
    threadgroup float unturned[32 * TURNING];
    uint lane = thread_position_in_grid.x % 32, head = thread_position_in_grid.x / 32;
    uint token = thread_position_in_grid.y;
    bool is_query = head < HEADS, is_value = head >= HEADS + KV_HEADS;
    const device int32_t *row = table + token * uint(table_shape[1]);
    uint position = uint(row[0]), page = uint(row[1 + position / 64]);

    uint source = token * (HEADS + GATES + 2 * KV_HEADS) + head + min(head, uint(GATES));
    float x[EACH], gains[EACH], cosines[TURNING], sines[TURNING];
    float squares[4] = {0.0f, 0.0f, 0.0f, 0.0f};
    UNROLL
    for (uint i = 0; i < EACH; i++) {
        x[i] = qkv[source * SIZE + 32 * i + lane];
        gains[i] = NORMS ? (is_query ? q_gain : k_gain)[32 * i + lane] : 1.0f;
    }
    UNROLL
    for (uint i = 0; i < TURNING; i++) {
        cosines[i] = rotations[token * ROTARY + (32 * i + lane) % HALF];
        sines[i] = rotations[token * ROTARY + (32 * i + lane) % HALF + HALF];
    }
    if (NORMS && !is_value) {
        UNROLL
        for (uint i = 0; i < EACH; i++) squares[i % 4] = fma(x[i], x[i], squares[i % 4]);
        float factor = inverse_rms(squares, SIZE, EPSILON);
        UNROLL
        for (uint i = 0; i < EACH; i++) x[i] = x[i] * factor * gains[i];
    }
    if (!is_value) {
        UNROLL
        for (uint i = 0; i < TURNING; i++) unturned[32 * i + lane] = x[i];
        threadgroup_barrier(mem_flags::mem_threadgroup);
        UNROLL
        for (uint i = 0; i < TURNING; i++) {
            uint at = 32 * i + lane;
            if (at < HALF)
                x[i] = fma(x[i], cosines[i], -(unturned[at + HALF] * sines[i]));
            else if (at < ROTARY)
                x[i] = fma(unturned[at - HALF], sines[i], x[i] * cosines[i]);
        }
    }

    if (is_query) {
        float scale = precise::divide(1.0f, precise::sqrt(float(SIZE)));
        UNROLL
        for (uint i = 0; i < EACH; i++)
            queries[(token * HEADS + head) * SIZE + 32 * i + lane] = x[i] * scale;
        return;
    }
    uint kv_head = (head - HEADS) % KV_HEADS, codes[EACH];
    uint first = ((token * KV_HEADS + kv_head) * 2 + (is_value ? 1 : 0)) * WORDS;
    for (uint word = lane; word < WORDS; word += 32)
        places[first + word] = (page * KV_HEADS + kv_head) * 128 * WORDS +
                               place_of<KIND, SIZE>(is_value, position % 64, word);
    device ushort *entry = entries + first;
    UNROLL
    for (uint i = 0; i < EACH; i++)
        codes[i] = encode<KIND>(x[i], lane, entry + code_words<KIND, SIZE>() + i);
    device Codes *twos = (device Codes *)entry;
    UNROLL
    for (uint i = 0; i < EACH; i += 2) {
        if (is_value) {
            twos[(lane * EACH + i) / 2] = Codes(codes[i] | codes[i + 1] << bits(KIND));
            continue;
        }
        // Neighbours trade, so that the even lane has two dimensions of i and the odd two of i + 1.
        bool odd = lane % 2 == 1;
        uint theirs = simd_shuffle_xor(odd ? codes[i] : codes[i + 1], ushort(1));
        twos[16 * (i + lane % 2) + lane / 2] =
            Codes(odd ? theirs | codes[i + 1] << bits(KIND) : codes[i] | theirs << bits(KIND));
    }
}
