// Split attention, second half: merges a head's partial results in page order, and writes Groups.
//
// Grid    (HEADS * SIZE, tokens). A thread takes one dimension of one head.
// Method  The running peak is a prefix maximum, so the lanes find 32 pages' shares at once. The
//         serial work that is left is a multiply and an fma for each page.
// ROTATED The cache is quantized, so the result is rotated back. A threadgroup is then one block of
//         the rotation, and otherwise one SIMD group.
#include "hadamard.metal"
#include "softmax.metal"

template <int HEADS, int KV_HEADS, int SIZE, int GATED, int ROTATED, int FORMAT>
[[kernel]] void attend_merge(const device float *partials, const constant int *partials_shape,
                             const device int32_t *table, const device float *qkv, device float *y,
                             uint3 thread_position_in_grid [[thread_position_in_grid]]) {
    using namespace bonsai;
    constexpr uint BLOCK = ROTATED ? head_block(SIZE) : 32;
    threadgroup float stage[BLOCK];
    uint pages = uint(partials_shape[2]);
    uint token = thread_position_in_grid.y, at = token * HEADS * SIZE + thread_position_in_grid.x;
    uint lane = at % 32, last = uint(table[token * (pages + 1)]) / 64;
    const device float *from = partials + ulong(at / SIZE) * pages * (SIZE + 2);

    Softmax all = {-INFINITY, 0.0f};
    float result = 0.0f, gate = GATED ? gate_of<HEADS, KV_HEADS, SIZE>(qkv, at) : 0.0f;
    NO_UNROLL
    for (uint start = 0; start <= last; start += 32) {
        const device float *mine = from + min(start + lane, last) * (SIZE + 2) + SIZE;
        Softmax page = {mine[0], mine[1]};
        float loaded[32];
        UNROLL
        for (uint n = 0; n < 32; n++)
            loaded[n] = from[min(start + n, last) * (SIZE + 2) + at % SIZE];

        float running = fmax(all.peak, page.peak);
        UNROLL
        for (uint i = 0; i < 5; i++)
            running = fmax(running, simd_shuffle_up(running, ushort(1 << i)));
        float before = simd_shuffle_up(running, ushort(1));
        float2 share = shares(lane == 0 ? all.peak : before, page.peak);
        all.peak = simd_broadcast(running, ushort(31));

        UNROLL
        for (uint n = 0; n < 32; n++) {
            if (start + n > last) continue;
            float2 theirs =
                float2(simd_broadcast(share[0], ushort(n)), simd_broadcast(share[1], ushort(n)));
            all.total = merged(all.total, simd_broadcast(page.total, ushort(n)), theirs);
            result = merged(result, loaded[n], theirs);
        }
    }
    result *= precise::divide(1.0f, all.total);
    if (ROTATED) {
        hadamard<BLOCK, BLOCK>(&result, stage, at % BLOCK);
        result *= head_sign(at % SIZE);
    }
    emit(GATED ? times_sigmoid(result, gate) : result, lane, (device Group<FORMAT> *)y + at / 32);
}
