// A job is done when its items are, not when every thread has turned up. So a thread that is slow,
// asleep or descheduled costs nothing unless it holds an item, and a forked child, which has no
// workers at all, still gets its answer.
#define _DARWIN_C_SOURCE
#define _POSIX_C_SOURCE 200809L
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>
#ifdef __APPLE__
#include <pthread/qos.h>
#endif

enum { SPINS = 400, CACHE_LINE = 128, STACK_BYTES = 1 << 21 };
static const double PATIENCE = 2e-3; // Seconds; outlasts the Python between two tokens.

struct pool {
    _Alignas(CACHE_LINE) atomic_size_t unclaimed;
    task *run;
    const void *context;
    size_t items;
    _Alignas(CACHE_LINE) atomic_size_t finished;
    _Alignas(CACHE_LINE) atomic_size_t sleepers;
    atomic_bool stopping;
    size_t threads, started;
    pid_t owner;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    pthread_t *workers;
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

// Claims are long while much is left, which streams memory well, and short near the end, which
// lets uneven cores finish together. The job is read only after a claim, when it cannot change.
static bool work(pool *p) {
    bool worked = false;
    size_t left = atomic_load_explicit(&p->unclaimed, memory_order_relaxed);
    while (left) {
        size_t count = 1 + left / (2 * p->threads);
        if (!atomic_compare_exchange_weak(&p->unclaimed, &left, left - count)) continue;
        p->run(p->context, p->items - left, p->items - left + count);
        atomic_fetch_add_explicit(&p->finished, count, memory_order_release);
        left = atomic_load_explicit(&p->unclaimed, memory_order_relaxed);
        worked = true;
    }
    return worked;
}

static void sleep_until_needed(pool *p) {
    pthread_mutex_lock(&p->mutex);
    atomic_fetch_add(&p->sleepers, 1);
    if (!p->unclaimed && !p->stopping) pthread_cond_wait(&p->wake, &p->mutex);
    atomic_fetch_sub(&p->sleepers, 1);
    pthread_mutex_unlock(&p->mutex);
}

static void wake_all(pool *p) {
    pthread_mutex_lock(&p->mutex);
    pthread_cond_broadcast(&p->wake);
    pthread_mutex_unlock(&p->mutex);
}

static void *worker(void *argument) {
    pool *p = argument;
#ifdef __APPLE__
    pthread_set_qos_class_self_np(QOS_CLASS_USER_INTERACTIVE, 0); // Asks for a performance core.
#endif
    double idle_since = 0;
    for (size_t attempt = 0; !p->stopping; attempt++) {
        if (work(p)) attempt = 0;
        if (attempt == SPINS) idle_since = monotonic_seconds();
        if (attempt > SPINS && monotonic_seconds() - idle_since > PATIENCE) {
            sleep_until_needed(p);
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
    p->items = items;
    atomic_store_explicit(&p->finished, 0, memory_order_relaxed);
    atomic_store(&p->unclaimed, items);
    if (p->sleepers && p->owner == getpid()) wake_all(p);
    work(p);
    for (size_t attempt = 0; p->finished < items; attempt++) wait_a_moment(attempt);
}

pool *pool_create(size_t threads) {
    pool *p = aligned_alloc(CACHE_LINE, sizeof *p);
    if (!p) return NULL;
    *p = (pool){.threads = threads, .owner = getpid()};
    p->workers = calloc(threads, sizeof *p->workers);
    pthread_mutex_init(&p->mutex, NULL);
    pthread_cond_init(&p->wake, NULL);

    sigset_t all, before; // Workers inherit this mask, which leaves Ctrl-C to the caller.
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    while (p->workers && p->started < threads - 1 &&
           pthread_create(&p->workers[p->started], &attributes, worker, p) == 0)
        p->started++;
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &before, NULL);

    if (p->started == threads - 1) return p;
    pool_destroy(p);
    return NULL;
}

void pool_destroy(pool *p) {
    if (p->owner == getpid()) {
        p->stopping = true;
        wake_all(p);
        for (size_t i = 0; i < p->started; i++) pthread_join(p->workers[i], NULL);
        pthread_cond_destroy(&p->wake);
        pthread_mutex_destroy(&p->mutex);
    }
    free(p->workers);
    free(p);
}

size_t pool_threads(const pool *p) {
    return p->threads;
}
