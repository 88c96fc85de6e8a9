// Head norms and RoPE. It writes scaled queries, and keys and values as the cache stores them:
// `entries` is [token][KV head][key, value][word], which one scatter then puts into the pool.
//
// Grid    (32 for each head of q, k and v, tokens). Lane l holds elements l, l + 32, ..., and so
//         both halves of each of its pairs. SIZE is a multiple of 64.
#include "common.metal"
#include "cache.metal"

template <int HEADS, int KV_HEADS, int SIZE, int BITS, bool NORMS>
[[kernel]] void rope(const device float *qkv, const device float *q_gain,
                     const device float *k_gain, const device float *rotations,
                     const constant float &epsilon, device float *queries, device uint16_t *entries,
                     uint3 thread_position_in_grid [[thread_position_in_grid]]) {
    constexpr uint EACH = SIZE / 32;
    uint lane = thread_position_in_grid.x % 32, head = thread_position_in_grid.x / 32;
    uint token = thread_position_in_grid.y;
    bool is_query = head < HEADS, is_value = head >= HEADS + KV_HEADS;
    const device float *from = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * SIZE;

    float x[EACH];
    for (uint i = 0; i < EACH; i++) x[i] = from[32 * i + lane];
    if (NORMS && !is_value) {
        float factor = bonsai::inverse_rms<SIZE>(from, lane, epsilon);
        const device float *gain = is_query ? q_gain : k_gain;
        for (uint i = 0; i < EACH; i++) x[i] = x[i] * factor * gain[32 * i + lane];
    }
    for (uint i = 0; i < EACH / 2 && !is_value; i++) {
        const device float *cosine = rotations + token * SIZE + 32 * i + lane;
        float a = x[i], b = x[i + EACH / 2], c = cosine[0], s = cosine[SIZE / 2];
        x[i] = fma(a, c, -(b * s));
        x[i + EACH / 2] = fma(a, s, b * c);
    }

    if (is_query) {
        float scale = precise::divide(1.0f, precise::sqrt(float(SIZE)));
        for (uint i = 0; i < EACH; i++)
            queries[(token * HEADS + head) * SIZE + 32 * i + lane] = x[i] * scale;
    } else {
        uint entry = (token * KV_HEADS + (head - HEADS) % KV_HEADS) * 2 + (is_value ? 1 : 0);
        for (uint i = 0; i < EACH; i++)
            bonsai::encode<BITS, SIZE>(x[i], i, lane,
                                       entries + entry * bonsai::head_words<BITS, SIZE>());
    }
}
