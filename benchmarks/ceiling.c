/* Prints what this machine can do at best: bytes read per second, then FLOPs per second.
 * Compile with -DLANES=16 or 8, and give it a thread count. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define BYTES_PER_THREAD (256 << 20)
#define STREAMS 4    /* Streams that are read side by side keep more loads in flight. */
#define CHAINS 12    /* This many independent sums fill the multiply-add units. */
#define STEPS 20000000
#define TRIES 3
#define MOST_THREADS 1024

typedef float vec __attribute__((vector_size(LANES * sizeof(float))));
static volatile float sink = 1;

static void *read_memory(void *memory) {
    const vec *from = memory;
    size_t count = BYTES_PER_THREAD / sizeof(vec) / STREAMS;
    vec sums[STREAMS] = {0};
    for (size_t at = 0; at < count; at++)
        for (size_t stream = 0; stream < STREAMS; stream++)
            sums[stream] += from[stream * count + at];
    for (size_t stream = 0; stream < STREAMS; stream++) sink += sums[stream][0];
    return NULL;
}

static void *multiply_add(void *unused) {
    vec sums[CHAINS], factor = (vec){0} + sink / (sink + 1);
    for (int chain = 0; chain < CHAINS; chain++) sums[chain] = factor + (float)chain;
    for (int step = 0; step < STEPS; step++)
        for (int chain = 0; chain < CHAINS; chain++) sums[chain] = sums[chain] * factor + factor;
    for (int chain = 0; chain < CHAINS; chain++) sink += sums[chain][0];
    return NULL;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static double least_seconds(void *(*work)(void *), size_t threads, char *memory) {
    double least = 1e9;
    for (int try = 0; try < TRIES; try++) {
        pthread_t ids[MOST_THREADS];
        double started = now();
        for (size_t thread = 0; thread < threads; thread++)
            pthread_create(&ids[thread], NULL, work, memory + thread * BYTES_PER_THREAD);
        for (size_t thread = 0; thread < threads; thread++) pthread_join(ids[thread], NULL);
        double seconds = now() - started;
        least = seconds < least ? seconds : least;
    }
    return least;
}

int main(int count, char **arguments) {
    size_t threads = atoi(arguments[1]), bytes = threads * BYTES_PER_THREAD;
    char *memory = aligned_alloc(2 << 20, bytes);
#ifdef MADV_HUGEPAGE
    madvise(memory, bytes, MADV_HUGEPAGE);
#endif
    memset(memory, 0x3C, bytes);
    printf("%g ", bytes / least_seconds(read_memory, threads, memory));
    double operations = 2.0 * LANES * CHAINS * STEPS * threads;
    printf("%g\n", operations / least_seconds(multiply_add, threads, memory));
}
