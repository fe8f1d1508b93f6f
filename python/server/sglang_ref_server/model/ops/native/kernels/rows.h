/* Sharing the rows of a light op between threads. */
#pragma once

/* Below this much work, handing it to another core costs more than it saves. */
#define FLOATS_PER_ITEM 4096

typedef void RowFunction(const void *op, size_t row);

typedef struct {
    RowFunction *function;
    const void *op;
    size_t rows, rows_per_item;
} RowJob;

static void run_rows(const void *argument, size_t item, size_t thread) {
    const RowJob *job = argument;
    size_t first = item * job->rows_per_item, end = least(first + job->rows_per_item, job->rows);
    for (size_t row = first; row < end; row++) job->function(job->op, row);
}

static bool for_each_row(Pool *pool, RowFunction *function, const void *op, size_t rows,
                         size_t width) {
    RowJob job = {function, op, rows, ceil_div(FLOATS_PER_ITEM, width)};
    pool_run(pool, run_rows, &job, ceil_div(rows, job.rows_per_item));
    return true;
}
