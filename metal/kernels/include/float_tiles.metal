// Products of floats in tiles, each sum being one chain of fma. No matrix unit may do these, since
// its order of summation is unspecified.
//
// Threads  A threadgroup's 128 are 16 lines of 8 places. A thread keeps DOWN x ACROSS sums in
//          registers: for rows line, line + 16, ... on the left and place, place + 8, ... on the
//          right.
// Stages   Both sides wait in threadgroup memory as [four columns][row], a slice at a time. A slice
//          is 32 columns at most.
#include "common.metal"

namespace bonsai {

// Some rows of floats in device memory. Rows past the last repeat it.
struct FloatRows {
    const device float4 *fours;
    uint stride, first, last;
};

// Stages ROWS rows, which is 16, 32 or 64: `count` fours of each, from number `start` on.
template <int ROWS>
inline void stage_rows(const thread FloatRows &rows, uint start, uint count, uint tid,
                       threadgroup float4 *stage) {
    const device float4 *row = rows.fours + min(rows.first + tid % ROWS, rows.last) * rows.stride;
    UNROLL
    for (uint n = 0; n < ROWS / 16; n++) {
        uint four = tid / ROWS * (ROWS / 16) + n;
        if (four < count) stage[four * ROWS + tid % ROWS] = row[start + four];
    }
}

// Continues a thread's sums, [DOWN][ACROSS], through `count` staged fours.
template <int DOWN, int ACROSS>
inline void extend_chains(const threadgroup float4 *left, const threadgroup float4 *right,
                          uint count, uint tid, thread float *sums) {
    NO_UNROLL
    for (uint four = 0; four < count; four++) {
        float4 own[DOWN];
        UNROLL
        for (uint d = 0; d < DOWN; d++) own[d] = left[16 * (four * DOWN + d) + tid / 8];
        UNROLL
        for (uint a = 0; a < ACROSS; a++) {
            float4 other = right[8 * (four * ACROSS + a) + tid % 8];
            UNROLL
            for (uint d = 0; d < DOWN; d++)
                sums[d * ACROSS + a] = chain(own[d], other, sums[d * ACROSS + a]);
        }
    }
}

} // namespace bonsai
