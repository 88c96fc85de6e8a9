// Runs a grid on x86-64, one threadgroup at a time, with a fiber for each thread.
//
// A SIMD group runs on until it reaches a barrier before the next one starts, forwards or
// backwards, so a missing barrier changes the result. Faults are reported, not fatal.
#define _GNU_SOURCE
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <xmmintrin.h>

enum { MAX_THREADS = 256, STACK = 1 << 16, FLUSH_TO_ZERO = 0x8040 };
enum { OK, DIVERGENT_SIMD, DIVERGENT_BARRIER, OVERRUN, TRAP };
enum { FINISHED = 0 }; // Otherwise a thread waits at +line (SIMD) or -line (barrier).

typedef struct {
    uint32_t group[3], grid[3], threads, index;
} place;
typedef void kernel(void **buffers, const place *);

static _Alignas(64) char stacks[MAX_THREADS][STACK + 64];
static void *fibers[MAX_THREADS], *scheduler, **buffers;
static int waiting[MAX_THREADS], direction;
static void (*awaited)(void);
static kernel *entry;
place here;
static sigjmp_buf escape;
uint32_t running_lane, running_thread;

void count_thread_start(void); // From counters.c.

__attribute__((naked)) static void swap(void **save, void *resume) {
    __asm__("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
            "mov %rsp, (%rdi); mov %rsi, %rsp;"
            "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

static void *fiber_of(uint32_t thread) {
    here.index = running_thread = thread;
    running_lane = thread % 32;
    return fibers[thread];
}

// A lane hands on straight to the next, which waits in the same calls, so that returns are predicted.
static void wait_at(int line) {
    uint32_t me = running_thread, next = me + direction;
    waiting[me] = line;
    swap(&fibers[me], next / 32 == me / 32 ? fiber_of(next) : scheduler);
}

void together(void operation(void), int line) {
    awaited = operation;
    wait_at(line);
}

void barrier(int line) { wait_at(-line); }

static void start(void) {
    place mine = here;
    count_thread_start();
    entry(buffers, &mine);
    wait_at(FINISHED);
}

static int run_simd_group(uint32_t first, int backwards) {
    direction = backwards ? -1 : 1;
    for (;;) {
        swap(&scheduler, fiber_of(backwards ? first + 31 : first));
        for (uint32_t i = 1; i < 32; i++)
            if (waiting[first + i] != waiting[first])
                return waiting[first] > 0 || waiting[first + i] > 0 ? DIVERGENT_SIMD : DIVERGENT_BARRIER;
        if (waiting[first] <= 0) return OK;
        awaited();
    }
}

static int run_threadgroup(int backwards) {
    for (uint32_t i = 0; i < here.threads; i++) {
        void **top = (void **)(stacks[i] + STACK);
        top[-2] = (void *)start;
        fibers[i] = top - 8;
    }
    do {
        for (uint32_t i = 0; i < here.threads; i += 32) {
            int status = run_simd_group(backwards ? here.threads - 32 - i : i, backwards);
            if (status) return status;
        }
        for (uint32_t i = 32; i < here.threads; i += 32)
            if (waiting[i] != waiting[0]) return DIVERGENT_BARRIER;
    } while (waiting[0] != FINISHED);
    return OK;
}

static void on_fault(int number) { siglongjmp(escape, number == SIGSEGV ? OVERRUN : TRAP); }

// Runs threadgroups `first` up to `last`, which count from the grid's end if it runs backwards.
int launch(kernel *k, void **arguments, const uint32_t grid[3], uint32_t threads, uint32_t first,
           uint32_t last, char *shared, size_t shared_bytes, int backwards, int flush) {
    struct sigaction handler = {.sa_handler = on_fault}, on_segv, on_ill;
    sigaction(SIGSEGV, &handler, &on_segv);
    sigaction(SIGILL, &handler, &on_ill);
    unsigned mode = _mm_getcsr();
    _mm_setcsr(flush ? mode | FLUSH_TO_ZERO : mode);

    entry = k, buffers = arguments;
    uint32_t across = grid[0] / threads, count = across * grid[1] * grid[2];
    int status = sigsetjmp(escape, 1);
    for (uint32_t i = first; !status && i < last; i++) {
        uint32_t n = backwards ? count - 1 - i : i;
        here = (place){{n % across, n / across % grid[1], n / across / grid[1]},
                       {grid[0], grid[1], grid[2]}, threads, 0};
        if (shared_bytes) memset(shared, 0xFF, shared_bytes);
        status = run_threadgroup(backwards);
    }
    _mm_setcsr(mode);
    sigaction(SIGSEGV, &on_segv, NULL);
    sigaction(SIGILL, &on_ill, NULL);
    return status;
}
