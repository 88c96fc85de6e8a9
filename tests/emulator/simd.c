// What the 32 lanes of a SIMD group do together, for metal.h and cuda.h.
//
// Each lane leaves its operands here and waits. The results are then worked out once for all.
#include <stdint.h>
#include <string.h>

// From runtime.c.
extern uint32_t running_lane;
void together(void operation(void), int line);

static union {
    uint32_t words[32];
    int32_t integers[32];
    float floats[32];
} given, found;

static void copy_all(void) { found = given; }

uint32_t lanes_shuffle(uint32_t x, uint32_t from, int line) {
    if (from > 31) __builtin_trap();
    given.words[running_lane] = x;
    together(copy_all, line);
    return found.words[from];
}

static uint32_t sources[32];

static void copy_one(void) {
    for (int i = 0; i < 32; i++)
        if (sources[i] != sources[0] || sources[i] > 31) __builtin_trap(); // It must be uniform.
    found.words[0] = given.words[sources[0]];
}

uint32_t lanes_broadcast(uint32_t x, uint32_t from, int line) {
    given.words[running_lane] = x, sources[running_lane] = from;
    together(copy_one, line);
    return found.words[0];
}

#define REDUCTION(type, name, member, combined)         \
    static void name##_of_all(void) {                   \
        type all = given.member[0];                     \
        for (int i = 1; i < 32; i++) {                  \
            type x = given.member[i];                   \
            all = combined;                             \
        }                                               \
        found.member[0] = all;                          \
    }                                                   \
    type name(type x, int line) {                       \
        given.member[running_lane] = x;                 \
        together(name##_of_all, line);                  \
        return found.member[0];                         \
    }

REDUCTION(uint32_t, lanes_sum, words, all + x)
REDUCTION(int32_t, lanes_max_integer, integers, all > x ? all : x)
REDUCTION(float, lanes_max, floats, all > x ? all : x)

// A test may clear the low bits of this, to make Apple's matrix unit less exact than it should be.
uint32_t matrix_mask = ~0u;

typedef float Row __attribute__((vector_size(32)));
typedef uint32_t RowBits __attribute__((vector_size(32)));
static Row left[8], right[8], addends[8], sums[8];

// The sum runs backwards, since no kernel may count on its order.
static void multiply_floats(void) {
    for (int row = 0; row < 8; row++) {
        Row sum = addends[row];
        for (int k = 7; k >= 0; k--) sum = (Row)((RowBits)(sum + left[row][k] * right[k]) & matrix_mask);
        sums[row] = sum;
    }
}

// d = a @ b + c. A lane has two elements of each, laid out as in MLX's steel/gemm/mma.h.
void lanes_multiply_8x8(float *d, const float *a, const float *b, const float *c, int line) {
    uint32_t lane = running_lane, row = lane / 16 * 4 + lane / 2 % 4, column = (lane & 8) / 2 + lane % 2 * 2;
    for (int e = 0; e < 2; e++)
        left[row][column + e] = a[e], right[row][column + e] = b[e], addends[row][column + e] = c[e];
    together(multiply_floats, line);
    for (int e = 0; e < 2; e++) d[e] = sums[row][column + e];
}

// c = a @ b.T, where a is M x K bytes and b is N x K. Only b may be unsigned.
static inline void multiply_bytes(int m, int n, int k, int8_t a[m][k], int8_t b[n][k], int unsigned_b,
                                  int32_t c[m][n]) {
    for (int at = 0; at < m * n; at++) {
        int32_t dot = 0;
        for (int i = 0; i < k; i++) dot += a[at / n][i] * (unsigned_b ? (uint8_t)b[at % n][i] : b[at % n][i]);
        c[at / n][at % n] = dot;
    }
}

static int8_t rows[16][32], columns[8][32];
static int32_t dots[16][8];

static void multiply_16x8(void) { multiply_bytes(16, 8, 32, rows, columns, 0, dots); }
static void multiply_16x8_unsigned(void) { multiply_bytes(16, 8, 32, rows, columns, 1, dots); }

// The fragments of mma.m16n8k32 in the PTX manual: register r of A is row g + 8 * (r % 2) from column
// 4t + 16 * (r / 2), register r of B is column g from row 4t + 16r, for lane 4g + t.
void lanes_multiply_16x8(int32_t *c, const uint32_t *a, const uint32_t *b, int unsigned_b, int line) {
    uint32_t g = running_lane / 4, t = running_lane % 4;
    for (int r = 0; r < 4; r++) memcpy(&rows[g + 8 * (r % 2)][4 * t + 16 * (r / 2)], a + r, 4);
    for (int r = 0; r < 2; r++) memcpy(&columns[g][4 * t + 16 * r], b + r, 4);
    together(unsigned_b ? multiply_16x8_unsigned : multiply_16x8, line);
    for (int i = 0; i < 4; i++) c[i] += dots[g + 8 * (i / 2)][2 * t + i % 2];
}

static int8_t tensor_left[16][16], tensor_right[32][16];
static int32_t tensor_sums[16][32];

static void multiply_16x32(void) { multiply_bytes(16, 32, 16, tensor_left, tensor_right, 0, tensor_sums); }

// A test may set this, to give the tensor unit a lane layout that is not the documented one.
uint32_t tensor_lane_swap = 0;

// c = a @ b.T, plus c if it accumulates. As in MLX's steel/gemm/nax.h, a fragment is 16 x 16, and
// element e of a lane's eight is at row + 8 * (e / 4) and column + e % 4. b and c have two fragments.
void lanes_multiply_16x32(int32_t *c, const int8_t *a, const int8_t *b, int accumulate, int line) {
    uint32_t lane = running_lane, quad = lane >> 2;
    uint32_t row = (quad & 4) | (lane >> 1 & 3), column = ((quad & 2) | (lane & 1)) * 4;
    for (int n = 0; n < 2; n++) memcpy(&tensor_left[row + 8 * n][column], a + 4 * n, 4);
    for (int n = 0; n < 4; n++) memcpy(&tensor_right[row + 8 * n][column], b + 4 * n, 4);
    together(multiply_16x32, line);
    for (int e = 0; e < 16; e++) {
        int32_t dot = tensor_sums[row + 8 * (e / 4 % 2)][(16 * (e / 8) + column + e % 4) ^ tensor_lane_swap];
        c[e] = accumulate ? c[e] + dot : dot;
    }
}
