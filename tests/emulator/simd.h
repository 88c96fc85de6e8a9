// What runtime.c and simd.c offer a kernel. All that wait together must come from the same `line`.
extern "C" {
extern unsigned running_lane;
void barrier(int line);
unsigned lanes_shuffle(unsigned x, unsigned from, int line);
unsigned lanes_broadcast(unsigned x, unsigned from, int line);
unsigned lanes_sum(unsigned x, int line);
int lanes_max_integer(int x, int line);
float lanes_max(float x, int line);
void lanes_multiply_8x8(float *d, const float *a, const float *b, const float *c, int line);
void lanes_multiply_16x8(int *c, const unsigned *a, const unsigned *b, int unsigned_b, int line);
void lanes_multiply_16x32(int *c, const signed char *a, const signed char *b, int accumulate, int line);
}

template <typename T> T shuffled(T x, unsigned from, int line) {
    return __builtin_bit_cast(T, lanes_shuffle(__builtin_bit_cast(unsigned, x), from, line));
}
