// All of a Gated DeltaNet between its products, for one span, into Groups.
//
// Grid    (256 for each value head, then a thread for each column of the window).
// Layout  `part` and its successor `next` are as backends/state.py says. `span` has the span's
//         first token in the step, its count, how many are replayed and pending, and whether
//         it is fresh.
// Method  A head's memory is read once, stays in registers, and is written once. A thread has four
//         columns of one strand. Tokens go CHUNK at a time, in three stages: a SIMD group convolves
//         one query, key or value; all run the recurrence; a SIMD group norms and gates one result.
// Limits  `gates`, `rates` and `biases` may be short, and so `constant`. They go to no function.
#include "groups.metal"

namespace bonsai {

enum { HEAD = 128, TAPS = 4, WINDOW = 11, CHUNK = 8 };
enum { QUERY, KEY, VALUE };

// The layer's inputs as one run of rows: those `held` in the window, and then the span's own.
template <int ROW, int WIDTH> struct Inputs {
    const device float *window, *own;
    uint blank, held; // The first `blank` are zeros, whatever the window has.
};

template <int ROW, int WIDTH>
inline float input_at(const thread Inputs<ROW, WIDTH> &inputs, uint row, uint column) {
    const device float *from =
        row < inputs.held ? inputs.window + row * ROW : inputs.own + (row - inputs.held) * WIDTH;
    float value = from[column];
    return row < inputs.blank ? 0.0f : value;
}

// A lane's four channels of one head, for the token whose oldest tap is on `row`.
template <int CHANNELS, int ROW, int WIDTH>
inline float4 convolve(const thread Inputs<ROW, WIDTH> &inputs, const device float *taps, uint row,
                       uint channel) {
    float x[4 * TAPS], weights[4 * TAPS];
    UNROLL
    for (uint n = 0; n < 4 * TAPS; n++) {
        x[n] = input_at(inputs, row + n / 4, channel + n % 4 * 32);
        weights[n] = taps[n / 4 * CHANNELS + channel + n % 4 * 32];
    }
    float4 sums = float4(0.0f);
    UNROLL
    for (uint n = 0; n < 4 * TAPS; n++)
        sums[n % 4] = fma(floored(x[n]), floored(weights[n]), sums[n % 4]);
    UNROLL
    for (uint i = 0; i < 4; i++) sums[i] = floored(silu(sums[i]));
    return sums;
}

inline float4 with_length(float4 x, float length) {
    float squares[4];
    UNROLL
    for (uint i = 0; i < 4; i++) squares[i] = fma(x[i], x[i], 0.0f);
    float factor = precise::divide(length, precise::sqrt(total_of(squares) + 1e-6f));
    UNROLL
    for (uint i = 0; i < 4; i++) x[i] = floored(x[i] * factor);
    return x;
}

inline float softplus(float x) {
    float e = exponential(-fabs(x)), z = precise::divide(e, e + 2.0f), square = z * z;
    float sum = fma(fma(fma(0.133333340f, square, 0.153846160f), square, 0.181818187f), square,
                    0.222222224f);
    sum = fma(fma(fma(sum, square, 0.285714298f), square, 0.400000006f), square, 0.666666687f);
    return fma(fma(sum, square, 2.0f), z, fmax(x, 0.0f));
}

// A key or query is staged so that `key[8 * i]` has the next four rows of this thread's strand.
inline float4 recall(const thread float4 *memory, const threadgroup float4 *key) {
    float4 sums = float4(0.0f);
    UNROLL
    for (uint i = 0; i < 4; i++) {
        float4 four = key[8 * i];
        UNROLL
        for (uint n = 0; n < 16; n++)
            sums[n % 4] = fma(four[n / 4], memory[4 * i + n / 4][n % 4], sums[n % 4]);
    }
    UNROLL
    for (uint n = 0; n < 12; n++) {
        float mine = sums[n % 4];
        sums[n % 4] = mine + simd_shuffle_xor(mine, ushort(16 >> n / 4));
    }
    return float4(floored(sums[0]), floored(sums[1]), floored(sums[2]), floored(sums[3]));
}

inline void remember(thread float4 *memory, const threadgroup float4 *key, float4 value, float kept,
                     float written) {
    float4 change = recall(memory, key);
    UNROLL
    for (uint c = 0; c < 4; c++) change[c] = floored(written * fma(-kept, change[c], value[c]));
    UNROLL
    for (uint i = 0; i < 4; i++) {
        float4 four = key[8 * i];
        UNROLL
        for (uint n = 0; n < 16; n++) {
            uint r = 4 * i + n / 4, c = n % 4;
            memory[r][c] = floored(fma(four[n / 4], change[c], memory[r][c] * kept));
        }
    }
}

inline void keep(const thread float4 *memory, device float4 *mine) {
    UNROLL
    for (uint r = 0; r < 16; r++) mine[256 * r] = memory[r];
}

} // namespace bonsai

template <int KEY_HEADS, int HEADS, int CYCLIC, int EPSILON, int FORM>
[[kernel]] void
delta_net(const device float *qkvz, const device float *gates, const device float *taps,
          const device float *rates, const device float *biases, const device float *gain,
          const device int32_t *span, const device float *part, device float *y, device float *next,
          uint3 thread_position_in_grid [[thread_position_in_grid]]) {
    using namespace bonsai;
    constexpr uint CHANNELS = (2 * KEY_HEADS + HEADS) * HEAD, WIDTH = CHANNELS + HEADS * HEAD;
    constexpr uint ROW = CHANNELS + 2 * HEADS, MEMORIES = HEADS * HEAD * HEAD;
    threadgroup float4 stage[CHUNK * 3 * 32]; // [token][QUERY, KEY, VALUE]
    threadgroup float4 readings[CHUNK * 32];
    threadgroup float2 factors[CHUNK]; // What is kept, and what is written.
    uint head = thread_position_in_grid.x / 256, me = thread_position_in_grid.x % 256;
    uint first = uint(span[0]), replayed = uint(span[2]), pending = uint(span[3]);
    uint tokens = replayed + uint(span[1]), settled = tokens - pending;
    bool fresh = span[4] != 0;
    Inputs<ROW, WIDTH> inputs = {part + MEMORIES, qkvz + first * WIDTH, fresh ? uint(TAPS - 1) : 0u,
                                 TAPS - 1 + replayed};

    if (head >= HEADS) {
        uint column = thread_position_in_grid.x - 256 * HEADS;
        if (column >= ROW) return;
        float moved[WINDOW];
        UNROLL
        for (uint n = 0; n < WINDOW; n++) {
            uint row = settled + n;
            if (n >= TAPS - 1 + pending)
                moved[n] = inputs.window[n * ROW + column];
            else if (column < CHANNELS || row < inputs.held)
                moved[n] = input_at(inputs, row, column);
            else
                moved[n] = gates[(first + row - inputs.held) * 2 * HEADS + column - CHANNELS];
        }
        UNROLL
        for (uint n = 0; n < WINDOW; n++) next[MEMORIES + n * ROW + column] = moved[n];
        return;
    }

    uint lane = me % 32, team = me / 32, strand = lane / 4, quad = 4 * team + lane % 4;
    uint key_head = CYCLIC ? head % KEY_HEADS : head / (HEADS / KEY_HEADS);
    uint mine = (head * HEAD + strand) * 32 + quad;
    float4 memory[16];
    UNROLL
    for (uint r = 0; r < 16; r++)
        memory[r] = fresh ? float4(0.0f) : ((const device float4 *)part)[mine + 256 * r];
    if (settled == 0) keep(memory, (device float4 *)next + mine);

    NO_UNROLL
    for (uint done = 0; done < tokens; done += CHUNK) {
        uint count = min(tokens - done, uint(CHUNK));
        NO_UNROLL
        for (uint job = team; job < 3 * count; job += 8) {
            uint token = done + job / 3, role = job % 3;
            float alpha_beta[2], rate = rates[head], bias = biases[head];
            UNROLL
            for (uint n = 0; n < 2; n++)
                alpha_beta[n] =
                    token < replayed
                        ? input_at(inputs, TAPS - 1 + token, CHANNELS + n * HEADS + head)
                        : gates[((first + token - replayed) * 2 + n) * HEADS + head];
            uint channel = (role * KEY_HEADS + (role == VALUE ? head : key_head)) * HEAD + lane;
            float4 x = convolve<CHANNELS>(inputs, taps, token, channel);
            if (role != VALUE)
                x = with_length(x, role == KEY ? 1.0f : 0.0883883461f);
            else if (lane == 0)
                factors[job / 3] =
                    float2(floored(exponential(rate * softplus(alpha_beta[0] + bias))),
                           times_sigmoid(1.0f, alpha_beta[1]));
            uint place = role == VALUE ? lane : lane % 8 * 4 + lane / 8;
            UNROLL
            for (uint i = 0; i < 4; i++)
                ((threadgroup float *)stage)[job * HEAD + 32 * i + place] = x[i];
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);

        NO_UNROLL
        for (uint n = 0; n < count; n++) {
            const threadgroup float4 *own = stage + n * 3 * 32;
            float2 factor = factors[n];
            remember(memory, own + 32 * KEY + strand, own[32 * VALUE + quad], factor[0], factor[1]);
            float4 reading = recall(memory, own + 32 * QUERY + strand);
            if (strand == 0) readings[32 * n + quad] = reading;
            if (done + n + 1 == settled) keep(memory, (device float4 *)next + mine);
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);

        if (team < count && done + team >= replayed) {
            uint token = done + team - replayed;
            float x[4], z[4], gains[4], squares[4];
            UNROLL
            for (uint i = 0; i < 4; i++) {
                x[i] = ((const threadgroup float *)readings)[team * HEAD + 32 * i + lane];
                z[i] = inputs.own[token * WIDTH + CHANNELS + head * HEAD + 32 * i + lane];
                gains[i] = gain[32 * i + lane];
            }
            UNROLL
            for (uint i = 0; i < 4; i++) squares[i] = fma(x[i], x[i], 0.0f);
            float factor = inverse_rms(squares, HEAD, EPSILON);
            UNROLL
            for (uint i = 0; i < 4; i++)
                emit(silu(z[i]) * (x[i] * factor * gains[i]), lane,
                     (device Group<FORM> *)y + (token * HEADS + head) * 4 + i);
        }
    }
}
