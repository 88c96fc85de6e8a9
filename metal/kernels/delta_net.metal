// A Gated DeltaNet layer between its input and output projections, for one span: the convolution,
// the gates, the delta rule, the norm and the output gate. The result is written as Groups.
//
// Grid    (256 for each value head, then a thread for each column of the window).
// Layout  `part` is this layer's part of the sequence's slot, as backends/state.py lays it out: the
//         recurrent state, then the convolution's window. `next` is the part after the step.
//         `span` holds the span's first token in the step, its length, how many tokens are replayed
//         and pending, and whether the state starts from zeros. See Span in backends/step.py.
// Method  A head's 128 x 128 state is read once, stays in registers, and is written once, after the
//         last committed token. Strand s is rows s, s + 8, ... of the state, and a thread holds
//         four columns of one strand. Tokens go CHUNK at a time, in three stages: a SIMD group
//         convolves one query, key or value; all threads run the recurrence; a SIMD group norms and
//         gates one result. The threads past the last head only shift the window.
// Limits  MLX puts a short array in the `constant` address space. `gates`, `rates` and `biases` may
//         be short, so no function takes them as arguments.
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

// Convolves a lane's four channels of one head, for the token whose oldest tap is on `row`.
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

// Scales a head, of which each lane holds four values, to the given length.
inline float4 l2_normalize(float4 x, float length) {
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

// Returns this thread's four columns of key @ state.
// A key or query is staged so that `key[8 * i]` has the next four rows of this thread's strand.
inline float4 readout(const thread float4 *state, const threadgroup float4 *key) {
    float4 sums = float4(0.0f);
    UNROLL
    for (uint i = 0; i < 4; i++) {
        float4 four = key[8 * i];
        UNROLL
        for (uint n = 0; n < 16; n++)
            sums[n % 4] = fma(four[n / 4], state[4 * i + n / 4][n % 4], sums[n % 4]);
    }
    UNROLL
    for (uint n = 0; n < 12; n++) {
        float mine = sums[n % 4];
        sums[n % 4] = mine + simd_shuffle_xor(mine, ushort(16 >> n / 4));
    }
    return float4(floored(sums[0]), floored(sums[1]), floored(sums[2]), floored(sums[3]));
}

// The gated delta rule: state = decay * state + outer(key, beta * (value - decay * key @ state)).
inline void delta_update(thread float4 *state, const threadgroup float4 *key, float4 value,
                         float decay, float beta) {
    float4 delta = readout(state, key);
    UNROLL
    for (uint c = 0; c < 4; c++) delta[c] = floored(beta * fma(-decay, delta[c], value[c]));
    UNROLL
    for (uint i = 0; i < 4; i++) {
        float4 four = key[8 * i];
        UNROLL
        for (uint n = 0; n < 16; n++) {
            uint r = 4 * i + n / 4, c = n % 4;
            state[r][c] = floored(fma(four[n / 4], delta[c], state[r][c] * decay));
        }
    }
}

inline void store_state(const thread float4 *state, device float4 *mine) {
    UNROLL
    for (uint r = 0; r < 16; r++) mine[256 * r] = state[r];
}

} // namespace bonsai

template <int KEY_HEADS, int HEADS, int CYCLIC, int EPSILON, int FORMAT>
[[kernel]] void
delta_net(const device float *qkvz, const device float *gates, const device float *taps,
          const device float *rates, const device float *biases, const device float *gain,
          const device int32_t *span, const device float *part, device float *y, device float *next,
          uint3 thread_position_in_grid [[thread_position_in_grid]]) {
    using namespace bonsai;
    constexpr uint CHANNELS = (2 * KEY_HEADS + HEADS) * HEAD, WIDTH = CHANNELS + HEADS * HEAD;
    constexpr uint ROW = CHANNELS + 2 * HEADS, STATE_FLOATS = HEADS * HEAD * HEAD;
    threadgroup float4 stage[CHUNK * 3 * 32]; // [token][QUERY, KEY, VALUE]
    threadgroup float4 readouts[CHUNK * 32];
    threadgroup float2 decay_beta[CHUNK]; // For each token.
    uint head = thread_position_in_grid.x / 256, tid = thread_position_in_grid.x % 256;
    uint first = uint(span[0]), replayed = uint(span[2]), pending = uint(span[3]);
    uint tokens = replayed + uint(span[1]), committed = tokens - pending;
    bool fresh = span[4] != 0;
    Inputs<ROW, WIDTH> inputs = {part + STATE_FLOATS, qkvz + first * WIDTH,
                                 fresh ? uint(TAPS - 1) : 0u, TAPS - 1 + replayed};

    if (head >= HEADS) { // Shift one column of the window past the committed tokens.
        uint column = thread_position_in_grid.x - 256 * HEADS;
        if (column >= ROW) return;
        float moved[WINDOW];
        UNROLL
        for (uint n = 0; n < WINDOW; n++) {
            uint row = committed + n;
            if (n >= TAPS - 1 + pending)
                moved[n] = inputs.window[n * ROW + column];
            else if (column < CHANNELS || row < inputs.held)
                moved[n] = input_at(inputs, row, column);
            else
                moved[n] = gates[(first + row - inputs.held) * 2 * HEADS + column - CHANNELS];
        }
        UNROLL
        for (uint n = 0; n < WINDOW; n++) next[STATE_FLOATS + n * ROW + column] = moved[n];
        return;
    }

    uint lane = tid % 32, simd_gid = tid / 32, strand = lane / 4, quad = 4 * simd_gid + lane % 4;
    uint key_head = CYCLIC ? head % KEY_HEADS : head / (HEADS / KEY_HEADS);
    uint mine = (head * HEAD + strand) * 32 + quad;
    float4 state[16];
    UNROLL
    for (uint r = 0; r < 16; r++)
        state[r] = fresh ? float4(0.0f) : ((const device float4 *)part)[mine + 256 * r];
    if (committed == 0) store_state(state, (device float4 *)next + mine);

    NO_UNROLL
    for (uint done = 0; done < tokens; done += CHUNK) {
        uint count = min(tokens - done, uint(CHUNK));
        NO_UNROLL
        for (uint job = simd_gid; job < 3 * count; job += 8) {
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
                x = l2_normalize(x, role == KEY ? 1.0f : 0.0883883461f);
            else if (lane == 0)
                decay_beta[job / 3] =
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
            float2 factor = decay_beta[n];
            delta_update(state, own + 32 * KEY + strand, own[32 * VALUE + quad], factor[0],
                         factor[1]);
            float4 result = readout(state, own + 32 * QUERY + strand);
            if (strand == 0) readouts[32 * n + quad] = result;
            if (done + n + 1 == committed) store_state(state, (device float4 *)next + mine);
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);

        if (simd_gid < count && done + simd_gid >= replayed) {
            uint token = done + simd_gid - replayed;
            float x[4], z[4], gains[4], squares[4];
            UNROLL
            for (uint i = 0; i < 4; i++) {
                x[i] = ((const threadgroup float *)readouts)[simd_gid * HEAD + 32 * i + lane];
                z[i] = inputs.own[token * WIDTH + CHANNELS + head * HEAD + 32 * i + lane];
                gains[i] = gain[32 * i + lane];
            }
            UNROLL
            for (uint i = 0; i < 4; i++) squares[i] = fma(x[i], x[i], 0.0f);
            float factor = inverse_rms(squares, HEAD, EPSILON);
            UNROLL
            for (uint i = 0; i < 4; i++)
                emit(silu(z[i]) * (x[i] * factor * gains[i]), lane,
                     (device Group<FORMAT> *)y + (token * HEADS + head) * 4 + i);
        }
    }
}
