// The layout of a weight matrix, and the epilogue that every matrix product shares.
//
// words   [16-row tile][32-column group][word][row], so that one uint4 is four rows.
// scales  [tile][block][row]. A block is four groups in 1-bit and ternary, and otherwise one.
//         Rows are padded with zeros to a multiple of 64, so that only stores need a guard.
#include "codes.metal"
#include "groups.metal"

namespace bonsai {

// RESIDUAL adds an array to the totals. SWIGLU writes Groups of silu(gate) * up, and a threadgroup
// then takes 32 gate rows and their 32 up rows.
enum { PLAIN, RESIDUAL, SWIGLU };

constexpr uint block_groups(int qtype) {
    return qtype <= TERNARY ? 4 : 1;
}

// Four adjacent rows of a matrix.
template <int QTYPE, int COLUMNS> struct Quad {
    const device uint4 *words;
    const device half4 *scales;
};

template <int QTYPE, int COLUMNS>
inline Quad<QTYPE, COLUMNS> quad_at(const device uint *words, const device half *scales, uint row) {
    uint groups = row / 16 * (COLUMNS / 32), within = row % 16 / 4;
    uint blocks = QTYPE < F16 ? groups / block_groups(QTYPE) * 4 + within : 0;
    return {(const device uint4 *)words + groups * bits(QTYPE) * 4 + within,
            (const device half4 *)scales + blocks};
}

template <int QTYPE, int COLUMNS>
inline uint4 word_of(const thread Quad<QTYPE, COLUMNS> &quad, uint g, uint word) {
    return quad.words[(g * bits(QTYPE) + word) * 4];
}

template <int QTYPE, int COLUMNS>
inline float4 scale_of(const thread Quad<QTYPE, COLUMNS> &quad, uint g) {
    half4 scales = quad.scales[g / block_groups(QTYPE) * 4];
    return float4(float(scales[0]), float(scales[1]), float(scales[2]), float(scales[3]));
}

// The outputs of one threadgroup: HEIGHT rows of TOKENS tokens.
template <int TOKENS, int HEIGHT, int EPILOGUE> struct Patch {
    uint first_token, tokens, part, rows;
};

template <int TOKENS, int HEIGHT, int EPILOGUE>
inline uint row_of(const thread Patch<TOKENS, HEIGHT, EPILOGUE> &patch, uint n) {
    if (EPILOGUE == SWIGLU) return n / 32 * (patch.rows / 2) + 32 * patch.part + n % 32;
    return HEIGHT * patch.part + n;
}

// A short patch repeats its last token.
template <int TOKENS, int HEIGHT, int EPILOGUE>
inline uint token_of(const thread Patch<TOKENS, HEIGHT, EPILOGUE> &patch, uint n) {
    return min(patch.first_token + n, patch.tokens - 1);
}

// Whether token `n` is such a repeat, by where each token starts. The first half is never skipped.
template <int TOKENS> inline bool is_repeat(const thread uint *starts, uint n) {
    return n > TOKENS / 2 && starts[n] == starts[n - 1];
}

// Applies the epilogue to `totals`, [TOKENS][HEIGHT], and writes y. The whole threadgroup calls it.
template <int THREADS, int OUT_FORMAT, int TOKENS, int HEIGHT, int EPILOGUE>
inline void finish(const thread Patch<TOKENS, HEIGHT, EPILOGUE> &patch,
                   const threadgroup float *totals, uint tid, const device float *residual,
                   device float *y) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
    uint count = min(uint(TOKENS), patch.tokens - patch.first_token);
    if (EPILOGUE == SWIGLU) {
        for (uint n = tid / 32; n < count; n += THREADS / 32) {
            const threadgroup float *gate = totals + n * HEIGHT + tid % 32;
            uint at = (patch.first_token + n) * (patch.rows / 64) + patch.part;
            emit(silu(gate[0]) * gate[32], tid % 32, (device Group<OUT_FORMAT> *)y + at);
        }
    } else {
        for (uint i = tid; i < count * HEIGHT; i += THREADS) {
            uint row = row_of(patch, i % HEIGHT);
            uint at = (patch.first_token + i / HEIGHT) * patch.rows + row;
            if (row < patch.rows)
                y[at] = EPILOGUE == RESIDUAL ? totals[i] + residual[at] : totals[i];
        }
    }
}

} // namespace bonsai
