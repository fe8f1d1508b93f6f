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
/* Fewer rows still have too few sums to hide a multiply-add's latency, so they take several panels
 * at once. The panels lie far apart, and the CPU's own prefetcher follows each as a stream. */
#define FLAT_PANELS 3
#define FLAT_ROWS (TILE_ROWS / FLAT_PANELS)
/* From so many tiles on, it pays to widen a Q8_0 panel once for all of them. The other types widen
 * so cheaply that it never does. */
#define TILES_TO_WIDEN 4

typedef struct {
    Linear op;
    float *operands;
    float *widened; /* Each thread has room here for one panel in float32. */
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
INLINE void multiply_tile(int rows, int type, const float *operand, const char *weights,
                          size_t inputs, Prefetch ahead, Pair *result) {
    if (rows <= FLAT_ROWS) __builtin_unreachable();
    Reader reader = {weights};
    Pair sums[TILE_ROWS];
    clear_tile(sums, rows);
    for (size_t input = 0; input + LANES <= inputs; input += LANES, operand += OPERAND_BLOCK) {
        read_scales(&reader, type, input);
        NO_UNROLL for (size_t lane = 0; lane < LANES; lane += 2) {
            for (size_t byte = 0; byte < 2 * line_bytes(type); byte += CACHE_LINE) {
                uintptr_t far = ahead.address + byte;
                FETCH_TO_LEVEL_2(rows <= FEW_ROWS ? across_pages(far) : far);
                FETCH_TO_LEVEL_1(reader.line + NEAR_BYTES + byte);
            }
            for (size_t byte = 0; rows > FEW_ROWS && byte < 2 * sizeof(vec); byte += CACHE_LINE)
                FETCH_TO_LEVEL_1((const char *)(operand + 2 * OPERAND_BLOCK + lane * LANES) + byte);
            add_to_tile(sums, rows, operand + lane, read_line(&reader, type));
            add_to_tile(sums, rows, operand + lane + 1, read_line(&reader, type));
            ahead.address += 2 * ahead.step;
        }
    }
    for (size_t lane = 0; lane < inputs % LANES; lane++)
        add_to_tile(sums, rows, operand + lane, read_line(&reader, type));
    UNROLL for (int row = 0; row < rows; row++) result[row] = sums[row];
}

static void multiply_panel(const void *argument, size_t item, size_t thread) {
    const LinearJob *job = argument;
    const Matrix *matrix = &job->op.matrix;
    size_t band = item / job->panels, panel = item % job->panels, inputs = matrix->inputs;
    size_t first = band * job->tiles / job->bands, end = (band + 1) * job->tiles / job->bands;
    const char *weights = panel_start(matrix, panel);
    int type = matrix->type;

    /* Several tiles share the fetching of the next panel, which this thread most likely gets. */
    size_t bytes = panel_bytes(matrix);
    Prefetch ahead = {(uintptr_t)weights, ceil_div(bytes, inputs * (end - first))};
    if (end - first > 1) ahead.address += bytes;
    else ahead.address += (job->op.rows <= FEW_ROWS ? STREAMS : 1) * PAGE_BYTES;

    if (type == Q8_0 && end - first >= TILES_TO_WIDEN) {
        float *widened = job->widened + thread * inputs * TILE_COLUMNS;
        widen_panel(weights, inputs, widened);
        weights = (const char *)widened, type = FLOAT32;
    }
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
        WITH_CONSTANT_TYPE(type, MULTIPLY)
#undef MULTIPLY
        write_sums(&job->op, sums, first_row, rows, panel);
    }
}

INLINE void multiply_flat_tile(int rows, int type, const float *operand, const char **weights,
                               size_t inputs, Pair result[][FLAT_ROWS]) {
    if (rows > FLAT_ROWS) __builtin_unreachable();
    Reader readers[FLAT_PANELS];
    Pair sums[FLAT_PANELS][FLAT_ROWS];
#define EACH_PANEL UNROLL for (int each = 0; each < FLAT_PANELS; each++)
    EACH_PANEL readers[each] = (Reader){weights[each]}, clear_tile(sums[each], rows);
    for (size_t input = 0; input + LANES <= inputs; input += LANES, operand += OPERAND_BLOCK) {
        EACH_PANEL read_scales(&readers[each], type, input);
        UNROLL for (size_t lane = 0; lane < LANES; lane++)
            EACH_PANEL add_to_tile(sums[each], rows, operand + lane, read_line(&readers[each], type));
    }
    NO_UNROLL for (size_t lane = 0; lane < inputs % LANES; lane++)
        EACH_PANEL add_to_tile(sums[each], rows, operand + lane, read_line(&readers[each], type));
    EACH_PANEL UNROLL for (int row = 0; row < rows; row++) result[each][row] = sums[each][row];
#undef EACH_PANEL
}

/* If the panels do not divide evenly, the last one stands in for those that are missing. */
static void multiply_flat(const void *argument, size_t item, size_t thread) {
    const LinearJob *job = argument;
    const Matrix *matrix = &job->op.matrix;
    size_t rows = job->op.rows, apart = ceil_div(job->panels, FLAT_PANELS);
    const char *weights[FLAT_PANELS];
    Pair sums[FLAT_PANELS][FLAT_ROWS];
    for (size_t each = 0; each < FLAT_PANELS; each++)
        weights[each] = panel_start(matrix, least(item + each * apart, job->panels - 1));
#define MULTIPLY(type) \
    WITH_CONSTANT_ROWS(rows, multiply_flat_tile, type, job->operands, weights, matrix->inputs, sums)
    WITH_CONSTANT_TYPE(matrix->type, MULTIPLY)
#undef MULTIPLY
    for (size_t each = 0, panel = item; panel < job->panels; each++, panel += apart)
        write_sums(&job->op, sums[each], 0, rows, panel);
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
    size_t widened = op->matrix.type == Q8_0 ? op->matrix.inputs * TILE_COLUMNS : 0;
    size_t scratch_floats = tiles * floats + pool_threads(pool) * widened;
    LinearJob job = {
        .op = *op,
        .operands = pool_scratch(pool, scratch_floats * sizeof(float)),
        .tiles = tiles,
        .bands = ceil_div(tiles, tiles_per_band),
        .panels = ceil_div(op->matrix.outputs, TILE_COLUMNS),
    };
    if (!job.operands) return false;
    job.widened = job.operands + tiles * floats;
    for_each_row(pool, gather_tile, &job, tiles, floats * gathering_cost(op));
    if (op->rows > FLAT_ROWS) pool_run(pool, multiply_panel, &job, job.bands * job.panels);
    else if (op->rows) pool_run(pool, multiply_flat, &job, ceil_div(job.panels, FLAT_PANELS));
    return true;
}
