// Splits an encoder's rows of queries, keys and values, and applies RoPE to the first two.
//
// Grid    (HEADS * SIZE, rows), 32 to a threadgroup. A thread takes one element of each.
// Output  As attend_full.metal takes them. The queries are scaled by 1 / sqrt(SIZE).
#include "common.metal"

namespace bonsai {

// Element `i` of a head after RoPE. `table` has the cosines, then the sines.
template <int SIZE>
inline float after_rope(const device float *head, const device float *table, uint i) {
    uint low = i % (SIZE / 2), high = low + SIZE / 2;
    float2 pair = rope_pair(head[low], head[high], table[low], table[high]);
    return i == low ? pair[0] : pair[1];
}

} // namespace bonsai

template <int HEADS, int SIZE>
[[kernel]] void split_heads(const device float *qkv, const device float *rope_table,
                            device float *queries, device float *entries,
                            uint3 thread_position_in_grid [[thread_position_in_grid]]) {
    using namespace bonsai;
    constexpr uint WIDTH = HEADS * SIZE;
    uint column = thread_position_in_grid.x, row = thread_position_in_grid.y, i = column % SIZE;
    const device float *head = qkv + 3 * row * WIDTH + column - i;
    const device float *table = rope_table + row * SIZE;

    float scale = precise::divide(1.0f, precise::sqrt(float(SIZE)));
    queries[row * WIDTH + column] = after_rope<SIZE>(head, table, i) * scale;
    entries[2 * row * WIDTH + column] = after_rope<SIZE>(head + WIDTH, table, i);
    entries[(2 * row + 1) * WIDTH + column] = head[2 * WIDTH + i];
}
