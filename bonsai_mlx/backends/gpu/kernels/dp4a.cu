// gemv.metal with one more method: int8 dot products, for any packed weights.
#include "operands.metal"

namespace bonsai {

template <int TOKENS, int QTYPE, int COLUMNS, int FORMAT>
inline void add_run(const Quad<QTYPE, COLUMNS> &quad, const Group<FORMAT> *x, const uint *starts,
                    uint begin, uint end, float4 *sums) {
    // A small matrix has few threads, so each keeps as many loads under way as registers allow.
    constexpr uint BITS = bits(QTYPE), EACH = operands_in_word(QTYPE);
    constexpr uint AHEAD = QTYPE > TERNARY ? 1 : TOKENS > 4 ? 2 : 4;
    NO_UNROLL
    for (uint g = begin; g < end; g += AHEAD) {
        uint4 words[AHEAD * BITS];
        UNROLL
        for (uint i = 0; i < AHEAD * BITS; i++) words[i] = word_of(quad, g, i);
        float4 scale = scale_of(quad, g);
        UNROLL
        for (uint n = 0; n < AHEAD * TOKENS; n++) {
            uint a = n / TOKENS, t = n % TOKENS;
            if (is_repeat<TOKENS>(starts, t)) continue;
            const Group<FORMAT> *group = x + starts[t] + g + a;
            const uint4 *own = words + a * BITS;
            int dots[4] = {BIAS, BIAS, BIAS, BIAS};
            UNROLL
            for (uint pair = 0; pair < 4; pair++) {
                uint2 values = ((const uint2 *)group)[pair];
                UNROLL
                for (uint i = 0; i < 8; i++) {
                    uint k = 2 * pair + i / 4, r = i % 4;
                    uint weights = operand<QTYPE>(own[k / EACH][r], own[BITS - 1][r], k % EACH);
                    dots[r] = dot4<false>(weights, values[k % 2], dots[r]);
                }
            }
            UNROLL
            for (uint r = 0; r < 4; r++)
                sums[t][r] = add_group<QTYPE>(sums[t][r], dots[r], scale[r], group->scale);
        }
    }
}

} // namespace bonsai

#include "gemv.metal"
