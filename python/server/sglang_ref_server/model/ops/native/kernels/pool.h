/* Threads that share the items of one job at a time. */
#pragma once

#include <stddef.h>

typedef struct Pool Pool;

/* `thread` is below pool_threads(), and no two running tasks have the same one. */
typedef void Task(const void *job, size_t item, size_t thread);

Pool *pool_new(size_t threads); /* Returns NULL if memory or threads run out. */
void pool_free(Pool *pool);
size_t pool_threads(const Pool *pool);

/* Runs items 0 to count - 1, on the calling thread too, and returns once all are done. */
void pool_run(Pool *pool, Task *task, const void *job, size_t count);

/* A job that reads `count` streams side by side, each of `bytes`, which lie end to end. */
typedef struct {
    const char *start;
    size_t bytes, count;
} Streams;

/* While they have no job, the other threads read their shares of this one into their caches. The
 * memory must stay mapped until pool_stop_reading, which any thread may call. */
void pool_read_ahead(Pool *pool, Streams streams);
void pool_stop_reading(Pool *pool);

/* Returns a buffer that starts on a cache line and lasts until the next call, or NULL if memory
 * runs out. */
void *pool_scratch(Pool *pool, size_t bytes);
