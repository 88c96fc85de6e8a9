// Lets the AMX tier run anywhere. These follow the pseudocode in Intel's manual, and abort where
// the processor would fault.
#include <assert.h>

#define syscall(...) 0
#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbssd
#undef _tile_dpbusd
#define _tile_dpbssd(c, a, b) multiply_tiles(c, a, b, 1)
#define _tile_dpbusd(c, a, b) multiply_tiles(c, a, b, 0)
#define _tile_loadconfig(shapes) memcpy(&unit, shapes, 64)
#define _tile_release() (unit.palette = 0)

static _Thread_local struct {
    uint8_t palette, reserved[15];
    uint16_t bytes[16];
    uint8_t rows[16];
    wide tiles[8][16];
} unit;

static inline wide *tile(int t) {
    assert(unit.palette == 1 && unit.rows[t] && unit.rows[t] <= 16 && unit.bytes[t] <= 64);
    return unit.tiles[t];
}

static inline void _tile_zero(int t) {
    memset(tile(t), 0, sizeof unit.tiles[t]);
}

static inline void _tile_loadd(int t, const void *from, size_t stride) {
    for (int row = 0; row < unit.rows[t]; row++)
        memcpy(tile(t) + row, (const char *)from + row * stride, unit.bytes[t]);
}

static inline void _tile_stored(int t, void *to, size_t stride) {
    for (int row = 0; row < unit.rows[t]; row++)
        memcpy((char *)to + row * stride, tile(t) + row, unit.bytes[t]);
}

static inline void multiply_tiles(int c, int a, int b, int a_is_signed) {
    assert(unit.rows[c] == unit.rows[a] && unit.bytes[c] == unit.bytes[b]);
    assert(unit.bytes[a] == 4 * unit.rows[b]);
    wide *sums = tile(c), *left = tile(a), *right = tile(b);
    for (int m = 0; m < unit.rows[c]; m++)
        for (int k = 0; k < unit.rows[b]; k++)
            for (int n = 0; n < unit.bytes[c]; n++) {
                int8_t byte = left[m].bytes[4 * k + n % 4];
                sums[m].words[n / 4] += (a_is_signed ? byte : (uint8_t)byte) * right[k].bytes[n];
            }
}
