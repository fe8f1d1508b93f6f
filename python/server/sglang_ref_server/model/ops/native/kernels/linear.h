/* x @ weights.T: each output is one chain of multiply-adds over the inputs, in order. */
#pragma once

#include "matrix.h"
#include "operand.h"

/* The tiles that pass over a panel together should stay in the level 2 cache. */
#define BAND_BYTES (384 << 10)
#define LEAST_TILES_PER_BAND 4

/* Weights are fetched twice: early from memory to level 2, and just in time to level 1. */
#define NEAR_BYTES 512
#define PAGE_BYTES 4096
/* With so few rows the op waits only on memory. The CPU's own prefetcher follows one stream in
 * each page, so taking lines from several pages in turn keeps more of them in flight. */
#define FEW_ROWS (TILE_ROWS / 2 + 1)
#define STREAMS 4

typedef struct {
    Linear op;
    float *operands;
    size_t tiles, bands, panels;
} LinearJob;

/* A tile prefetches weights from `address` on, `step` bytes for each input. */
typedef struct {
    uintptr_t address;
    size_t step;
} Prefetch;

/* Tiles are as equal as they can be: 16 rows are 8 and 8, not 12 and 4. */
INLINE size_t first_row_of(const LinearJob *job, size_t tile) {
    return tile * job->op.rows / job->tiles;
}

INLINE float *operand_of(const LinearJob *job, size_t tile) {
    return job->operands + tile * operand_floats(job->op.matrix.inputs);
}

INLINE Pair add_pair(Pair sums, const float *from, size_t left) {
    sums.low += load_some(from, left, 0);
    if (left > LANES) sums.high += load_some(from + LANES, left - LANES, 0);
    return sums;
}

static void write_sums(const Linear *op, const Pair *sums, size_t first_row, size_t rows,
                       size_t panel) {
    size_t column = panel * TILE_COLUMNS, left = op->matrix.outputs - column;
    for (size_t row = 0; row < rows; row++) {
        float *out = op->out + (first_row + row) * op->matrix.outputs + column;
        Pair pair = op->bias ? add_pair(sums[row], op->bias + column, left) : sums[row];
        store_pair(out, op->accumulate ? add_pair(pair, out, left) : pair, left);
    }
}

INLINE uintptr_t across_pages(uintptr_t address) {
    uintptr_t offset = address % (STREAMS * PAGE_BYTES), line = offset / CACHE_LINE;
    return address - offset + line % STREAMS * PAGE_BYTES + line / STREAMS * CACHE_LINE;
}

/* The loop takes two inputs at a time, since a line of weights may be only half a cache line. */
INLINE void multiply_tile(int rows, int type, const float *operand, const char *line, size_t inputs,
                          Prefetch ahead, Pair *result) {
    Pair sums[TILE_ROWS];
    clear_tile(sums, rows);
    for (size_t block = 0; block < inputs / LANES; block++, operand += OPERAND_BLOCK) {
        NO_UNROLL for (size_t lane = 0; lane < LANES; lane += 2) {
            for (size_t byte = 0; byte < 2 * line_bytes(type); byte += CACHE_LINE) {
                uintptr_t far = ahead.address + byte;
                FETCH_TO_LEVEL_2(rows <= FEW_ROWS ? across_pages(far) : far);
                FETCH_TO_LEVEL_1(line + NEAR_BYTES + byte);
            }
            for (size_t byte = 0; rows > FEW_ROWS && byte < 2 * sizeof(vec); byte += CACHE_LINE)
                FETCH_TO_LEVEL_1((const char *)(operand + 2 * OPERAND_BLOCK + lane * LANES) + byte);
            add_to_tile(sums, rows, operand + lane, load_line(line, type));
            settle_tile(sums, rows);
            add_to_tile(sums, rows, operand + lane + 1, load_line(line + line_bytes(type), type));
            line += 2 * line_bytes(type);
            ahead.address += 2 * ahead.step;
        }
    }
    for (size_t lane = 0; lane < inputs % LANES; lane++, line += line_bytes(type))
        add_to_tile(sums, rows, operand + lane, load_line(line, type));
    UNROLL for (int row = 0; row < rows; row++) result[row] = sums[row];
}

static void multiply_panel(const void *argument, size_t item, size_t thread) {
    const LinearJob *job = argument;
    const Matrix *matrix = &job->op.matrix;
    size_t band = item / job->panels, panel = item % job->panels, inputs = matrix->inputs;
    size_t first = band * job->tiles / job->bands, end = (band + 1) * job->tiles / job->bands;
    const char *weights = panel_start(matrix, panel);

    /* Several tiles share the fetching of the next panel, which this thread most likely gets. */
    size_t line = line_bytes(matrix->type);
    Prefetch ahead = {(uintptr_t)weights, ceil_div(line, end - first)};
    if (end - first > 1) ahead.address += inputs * line;
    else ahead.address += (job->op.rows <= FEW_ROWS ? STREAMS : 1) * PAGE_BYTES;

    for (size_t tile = first; tile < end; tile++, ahead.address += inputs * ahead.step) {
        size_t first_row = first_row_of(job, tile), rows = first_row_of(job, tile + 1) - first_row;
        const float *operand = operand_of(job, tile);
        Pair sums[TILE_ROWS];
        for (size_t row = first_row; row < first_row + rows; row++) {
            const float *out = job->op.out + row * matrix->outputs + panel * TILE_COLUMNS;
            __builtin_prefetch(out, 1);
            __builtin_prefetch(out + LANES, 1);
        }
#define MULTIPLY(type) \
    WITH_CONSTANT_ROWS(rows, multiply_tile, type, operand, weights, inputs, ahead, sums)
        switch (matrix->type) {
            case FLOAT32: MULTIPLY(FLOAT32) break;
            case FLOAT16: MULTIPLY(FLOAT16) break;
            case BFLOAT16: MULTIPLY(BFLOAT16) break;
        }
#undef MULTIPLY
        write_sums(&job->op, sums, first_row, rows, panel);
    }
}

static void gather_tile(const void *argument, size_t tile) {
    const LinearJob *job = argument;
    size_t first = first_row_of(job, tile), end = first_row_of(job, tile + 1);
    for (size_t row = first; row < end; row++)
        gather_row(&job->op, row, operand_of(job, tile) + (row - first) * LANES);
}

static bool linear(Pool *pool, const Linear *op) {
    size_t tiles = ceil_div(op->rows, TILE_ROWS), floats = operand_floats(op->matrix.inputs);
    size_t tiles_per_band = most(BAND_BYTES / (floats * sizeof(float)), LEAST_TILES_PER_BAND);
    LinearJob job = {
        .op = *op,
        .operands = pool_scratch(pool, tiles * floats * sizeof(float)),
        .tiles = tiles,
        .bands = ceil_div(tiles, tiles_per_band),
        .panels = ceil_div(op->matrix.outputs, TILE_COLUMNS),
    };
    if (!job.operands) return false;
    for_each_row(pool, gather_tile, &job, tiles, floats * gathering_cost(op));
    pool_run(pool, multiply_panel, &job, job.bands * job.panels);
    return true;
}
