/* A job never waits for a thread to arrive: each thread has a share of the items, and whoever
 * finishes takes from the others. On busy cores the caller therefore just does the work alone,
 * where a barrier would stall it for a time slice in every op. */
#define _POSIX_C_SOURCE 200809L

#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "kernels.h"

/* A thread stays awake for longer than the pause between two steps, since waking it costs as much
 * as a small op. */
#define AWAKE_NS 1000000
/* A waiting thread looks this often before it offers its core to other programs. */
#define LOOKS_PER_YIELD 64
/* Reading further ahead would push the caller's own data out of the level 3 cache. */
#define MOST_AHEAD_BYTES (8 << 20)
/* A thread that reads ahead looks for a job after so much of each stream. */
#define AHEAD_STEP_BYTES 4096

typedef struct {
    /* The low half is the share's next item, and the high half is its end. */
    _Alignas(CACHE_LINE) _Atomic uint64_t share;
    _Alignas(CACHE_LINE) Pool *pool;
    pthread_t id;
    size_t hint, bytes_read; /* It has read so much of each stream of this hint. */
} Thread;

struct Pool {
    Task *task;
    const void *job;
    _Atomic size_t jobs_started, sleepers;
    _Atomic bool closing;
    size_t thread_count;
    _Alignas(CACHE_LINE) _Atomic size_t unfinished;
    _Alignas(CACHE_LINE) struct {
        _Atomic size_t hint; /* Each has a number of its own. It is 0 while the rest is not valid. */
        const char *_Atomic start;
        _Atomic size_t bytes, count, readers;
        size_t hints_given;
    } ahead;
    _Alignas(CACHE_LINE) pthread_mutex_t lock;
    pthread_cond_t wake;
    void *scratch;
    size_t scratch_bytes;
    Thread threads[];
};

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* Pauses a spinning thread, and returns whether the thread yielded its core. */
static bool relax(size_t looks) {
    if (looks % LOOKS_PER_YIELD == 0) return sched_yield() == 0;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
    return false;
}

/* The job is read only after an item is claimed, and cannot change until that is reported. */
static void take_items(Pool *pool, size_t self) {
    size_t done = 0;
    for (size_t turn = 0; turn < pool->thread_count; turn++) {
        _Atomic uint64_t *share = &pool->threads[(self + turn) % pool->thread_count].share;
        for (uint64_t seen = *share; (uint32_t)seen < seen >> 32;) {
            if (!atomic_compare_exchange_weak(share, &seen, seen + 1)) continue;
            pool->task(pool->job, (uint32_t)seen++, self);
            done++;
        }
    }
    if (done) pool->unfinished -= done;
}

/* Takes one step, if any is left. These are real loads, since a CPU drops most of so many
 * prefetches. */
static void read_ahead(Pool *pool, Thread *self) {
    size_t hint = pool->ahead.hint, threads = pool->thread_count;
    Streams streams = {pool->ahead.start, pool->ahead.bytes, pool->ahead.count};
    if (!hint) return;
    if (hint != self->hint) self->hint = hint, self->bytes_read = 0;
    size_t share = streams.bytes / threads, at = self->bytes_read;
    size_t end = least(at + AHEAD_STEP_BYTES, share);
    if (at >= end || at * streams.count * threads >= MOST_AHEAD_BYTES) return;
    pool->ahead.readers++;
    if (pool->ahead.hint == hint) {
        const volatile char *first = streams.start + share * (self - pool->threads);
        for (; at < end; at += CACHE_LINE)
            for (size_t each = 0; each < streams.count; each++)
                (void)first[at + each * streams.bytes];
    }
    pool->ahead.readers--;
    self->bytes_read = end;
}

static void wait_for_job(Thread *self, size_t last_job) {
    Pool *pool = self->pool;
    int64_t bedtime = now_ns() + AWAKE_NS;
    for (size_t looks = 1; pool->jobs_started == last_job; looks++) {
        read_ahead(pool, self);
        if (!relax(looks) || now_ns() < bedtime) continue;
        pthread_mutex_lock(&pool->lock);
        pool->sleepers++;
        while (pool->jobs_started == last_job) pthread_cond_wait(&pool->wake, &pool->lock);
        pool->sleepers--;
        pthread_mutex_unlock(&pool->lock);
    }
}

static void *serve(void *argument) {
    Thread *self = argument;
    Pool *pool = self->pool;
    for (;;) {
        size_t job = pool->jobs_started;
        if (pool->closing) return NULL;
        take_items(pool, self - pool->threads);
        wait_for_job(self, job);
    }
}

static void announce(Pool *pool) {
    pool->jobs_started++;
    if (pool->sleepers) {
        pthread_mutex_lock(&pool->lock);
        pthread_cond_broadcast(&pool->wake);
        pthread_mutex_unlock(&pool->lock);
    }
}

void pool_run(Pool *pool, Task *task, const void *job, size_t count) {
    size_t threads = pool->thread_count;
    if (count <= 1 || threads == 1) {
        for (size_t item = 0; item < count; item++) task(job, item, 0);
        return;
    }
    pool->task = task;
    pool->job = job;
    pool->unfinished = count;
    for (size_t thread = 0; thread < threads; thread++) {
        uint64_t first = ceil_div(count * thread, threads);
        uint64_t end = ceil_div(count * (thread + 1), threads);
        pool->threads[thread].share = end << 32 | first;
    }
    announce(pool);
    take_items(pool, 0);
    for (size_t looks = 1; pool->unfinished; looks++) relax(looks);
}

void pool_read_ahead(Pool *pool, Streams streams) {
    pool->ahead.hint = 0;
    pool->ahead.start = streams.start;
    pool->ahead.bytes = streams.bytes;
    pool->ahead.count = streams.count;
    pool->ahead.hint = ++pool->ahead.hints_given;
}

void pool_stop_reading(Pool *pool) {
    pool->ahead.hint = 0;
    for (size_t looks = 1; pool->ahead.readers; looks++) relax(looks);
}

Pool *pool_new(size_t threads) {
    size_t bytes = sizeof(Pool) + threads * sizeof(Thread);
    Pool *pool = aligned_alloc(CACHE_LINE, bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);
    pool->thread_count = threads;
    for (size_t index = 1; index < threads; index++) {
        Thread *thread = &pool->threads[index];
        thread->pool = pool;
        if (pthread_create(&thread->id, NULL, serve, thread) != 0) {
            thread->pool = NULL;
            pool_free(pool);
            return NULL;
        }
    }
    return pool;
}

void pool_free(Pool *pool) {
    pool->closing = true;
    announce(pool);
    for (size_t index = 1; index < pool->thread_count && pool->threads[index].pool; index++)
        pthread_join(pool->threads[index].id, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->lock);
    free(pool->scratch);
    free(pool);
}

size_t pool_threads(const Pool *pool) { return pool->thread_count; }

void *pool_scratch(Pool *pool, size_t bytes) {
    if (bytes > pool->scratch_bytes || !pool->scratch) {
        free(pool->scratch);
        pool->scratch_bytes = round_up(bytes + 1, CACHE_LINE);
        pool->scratch = aligned_alloc(CACHE_LINE, pool->scratch_bytes);
    }
    return pool->scratch;
}
