// The thread pool, with work stealing.
//
// A job is done when its items are, not when every thread has turned up. So a thread that is slow,
// asleep or descheduled costs nothing unless it holds an item, and a forked child, which has no
// workers at all, still gets its answer.
#define _DARWIN_C_SOURCE
#define _GNU_SOURCE
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>
#ifdef __APPLE__
#include <pthread/qos.h>
#endif

#ifdef __APPLE__
enum { SPINS = 40000 }; // A yield lowers a thread's priority there, so it comes late. Untuned.
#else
enum { SPINS = 400 };
#endif
enum { CACHE_LINE = 128, STACK_BYTES = 1 << 21, LEAST_STACK_BYTES = 1 << 19 };
static const double PATIENCE = 2e-3; // Seconds; outlasts the Python between two tokens.

// Each thread starts with an even share of the items. It works from the front, so that it streams
// through memory, and threads that have run out take from the back.
typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint64_t unclaimed; // begin << 32 | end, or 0 for none
    pool *pool;
    pthread_t thread;
} share;

struct pool {
    _Alignas(CACHE_LINE) task *run;
    const void *context;
    _Alignas(CACHE_LINE) atomic_size_t finished;
    _Alignas(CACHE_LINE) atomic_size_t sleepers;
    atomic_bool stopping;
    size_t threads, started;
    pid_t owner;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    share shares[]; // The caller's is the first.
};

double monotonic_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

// Spins at first, then offers the core to whatever else wants it.
static void wait_a_moment(size_t attempt) {
    if (attempt >= SPINS) {
        sched_yield();
        return;
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

// Each claim takes half of what is left, which lets uneven cores finish together. The job is read
// only after a claim, when it cannot change. Returns the number of items done.
static size_t drain(share *s, bool from_front) {
    size_t done = 0;
    uint64_t range = atomic_load_explicit(&s->unclaimed, memory_order_relaxed);
    while (range) {
        uint64_t begin = range >> 32, end = (uint32_t)range, count = (end - begin + 1) / 2;
        uint64_t rest = count == end - begin ? 0
                        : from_front         ? range + (count << 32)
                                             : range - count;
        if (!atomic_compare_exchange_weak(&s->unclaimed, &range, rest)) continue;
        size_t first = from_front ? begin : end - count;
        s->pool->run(s->pool->context, first, first + count);
        done += count;
        range = atomic_load_explicit(&s->unclaimed, memory_order_relaxed);
    }
    return done;
}

static void work(share *own) {
    pool *p = own->pool;
    size_t done = drain(own, true), index = (size_t)(own - p->shares);
    for (size_t i = 1; i < p->threads; i++)
        done += drain(&p->shares[(index + i) % p->threads], false);
    if (done) atomic_fetch_add_explicit(&p->finished, done, memory_order_release);
}

static void sleep_until_needed(share *own) {
    pool *p = own->pool;
    pthread_mutex_lock(&p->mutex);
    atomic_fetch_add(&p->sleepers, 1);
    if (!own->unclaimed && !p->stopping) pthread_cond_wait(&p->wake, &p->mutex);
    atomic_fetch_sub(&p->sleepers, 1);
    pthread_mutex_unlock(&p->mutex);
}

static void wake_all(pool *p) {
    pthread_mutex_lock(&p->mutex);
    pthread_cond_broadcast(&p->wake);
    pthread_mutex_unlock(&p->mutex);
}

static void *worker(void *argument) {
    share *own = argument;
    pool *p = own->pool;
#ifdef __APPLE__
    pthread_set_qos_class_self_np(QOS_CLASS_USER_INTERACTIVE, 0); // Asks for a performance core.
#endif
    double idle_since = 0;
    for (size_t attempt = 0; !p->stopping; attempt++) {
        if (atomic_load_explicit(&own->unclaimed, memory_order_relaxed)) {
            work(own);
            attempt = 0;
        }
        if (attempt == SPINS) idle_since = monotonic_seconds();
        if (attempt > SPINS && monotonic_seconds() - idle_since > PATIENCE) {
            sleep_until_needed(own);
            attempt = 0;
        }
        wait_a_moment(attempt);
    }
    return NULL;
}

void pool_run(pool *p, task *run, const void *context, size_t items) {
    if (items <= 1 || p->threads == 1) {
        if (items) run(context, 0, items);
        return;
    }
    p->run = run;
    p->context = context;
    atomic_store_explicit(&p->finished, 0, memory_order_relaxed);
    for (size_t i = 0, begin = 0; begin < items; i++) {
        size_t end = (items * (i + 1) + p->threads - 1) / p->threads;
        if (begin < end)
            atomic_store_explicit(&p->shares[i].unclaimed, (uint64_t)begin << 32 | end,
                                  memory_order_release);
        begin = end;
    }
    atomic_thread_fence(memory_order_seq_cst); // A worker sees its share, or we see that it sleeps.
    if (p->sleepers && p->owner == getpid()) wake_all(p);
    work(p->shares);
    for (size_t attempt = 0; p->finished < items; attempt++) wait_a_moment(attempt);
}

static bool start_thread(pthread_t *thread, void *(*job)(void *), void *argument) {
    sigset_t all, before; // The thread inherits this mask, which leaves Ctrl-C to the caller.
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    bool started = !pthread_create(thread, &attributes, job, argument);
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}

static size_t own_stack_bytes(void) {
#ifdef __APPLE__
    return pthread_get_stacksize_np(pthread_self());
#else
    size_t bytes = 0;
    pthread_attr_t attributes;
    if (pthread_getattr_np(pthread_self(), &attributes)) return 0;
    pthread_attr_getstacksize(&attributes, &bytes);
    pthread_attr_destroy(&attributes);
    return bytes;
#endif
}

bool call_with_large_stack(void *(*job)(void *), void *argument) {
    static _Thread_local size_t stack_bytes; // Asking is slow on Linux's main thread.
    if (!stack_bytes) stack_bytes = own_stack_bytes();
    if (stack_bytes >= LEAST_STACK_BYTES) {
        job(argument);
        return true;
    }
    pthread_t thread;
    return start_thread(&thread, job, argument) && !pthread_join(thread, NULL);
}

pool *pool_create(size_t threads) {
    void *memory; // The Intel half of a universal2 Python targets a macOS without aligned_alloc.
    if (posix_memalign(&memory, CACHE_LINE, sizeof(pool) + threads * sizeof(share))) return NULL;
    pool *p = memory;
    *p = (pool){.threads = threads, .owner = getpid()};
    for (size_t i = 0; i < threads; i++) p->shares[i] = (share){.pool = p};
    pthread_mutex_init(&p->mutex, NULL);
    pthread_cond_init(&p->wake, NULL);

    for (share *s = p->shares + 1; s < p->shares + threads; s++, p->started++)
        if (!start_thread(&s->thread, worker, s)) break;
    if (p->started == threads - 1) return p;
    pool_destroy(p);
    return NULL;
}

void pool_destroy(pool *p) {
    if (p->owner == getpid()) {
        p->stopping = true;
        wake_all(p);
        for (size_t i = 0; i < p->started; i++) pthread_join(p->shares[i + 1].thread, NULL);
        pthread_cond_destroy(&p->wake);
        pthread_mutex_destroy(&p->mutex);
    }
    free(p);
}

size_t pool_threads(const pool *p) {
    return p->threads;
}
