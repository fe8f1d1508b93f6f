/* x @ weights.T: each output is one chain of multiply-adds over the inputs, in order. */
#pragma once

#include "matrix.h"
#include "operand.h"

/* The tiles that pass over a panel together should stay in the level 2 cache. */
#define BAND_BYTES (384 << 10)
#define LEAST_TILES_PER_BAND 4

/* Weights are fetched early from memory to level 2. Only where every load takes a whole cache line
 * does it pay to fetch them again, just in time, to level 1. */
#define FAR_INPUTS 4
#define NEAR_BYTES 512
#define PAGE_BYTES 4096
/* A few rows have too few sums to hide a multiply-add's latency, so they take several panels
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

INLINE void write_columns(Linear op, const Pair *sums, size_t first_row, size_t rows, size_t column,
                          size_t count) {
    for (size_t row = 0; row < rows; row++) {
        float *out = op.out + (first_row + row) * op.matrix.outputs + column;
        Pair pair = op.bias ? add_pair(sums[row], op.bias + column, count) : sums[row];
        store_pair(out, op.accumulate ? add_pair(pair, out, count) : pair, count);
    }
}

/* A whole panel gets a loop of its own, free of the tests for a short one. */
static void write_sums(const Linear *op, const Pair *sums, size_t first_row, size_t rows,
                       size_t panel) {
    size_t column = panel * TILE_COLUMNS, left = op->matrix.outputs - column;
    if (left >= TILE_COLUMNS) write_columns(*op, sums, first_row, rows, column, TILE_COLUMNS);
    else write_columns(*op, sums, first_row, rows, column, left);
}

/* Fetches a tile's share of the coming weights, for FAR_INPUTS inputs. Only a tile that has its
 * panel to itself needs more than half as many bytes as it reads. */
INLINE void fetch_far(int type, Prefetch *ahead) {
    size_t half = FAR_INPUTS * line_bytes(type) / 2, share = FAR_INPUTS * ahead->step;
    for (size_t byte = 0; byte < half; byte += CACHE_LINE) {
        FETCH_TO_LEVEL_2(ahead->address + byte);
        if (__builtin_expect(share > half, 0)) FETCH_TO_LEVEL_2(ahead->address + half + byte);
    }
    ahead->address += share;
}

INLINE void fetch_near(int type, const float *block, size_t lane, const char *line) {
    if (sizeof(vec) < CACHE_LINE) return;
    for (size_t byte = 0; byte < line_bytes(type); byte += CACHE_LINE)
        FETCH_TO_LEVEL_1(line + NEAR_BYTES + byte);
    FETCH_TO_LEVEL_1(block + 2 * OPERAND_BLOCK + lane * LANES);
}

/* Where two threads share a core, the count of instructions sets the speed, and not that of
 * multiply-adds. So a block of the operand is unrolled, and has as few prefetches as will do. */
INLINE void multiply_tile(int rows, int type, const float *operand, const char *weights,
                          size_t inputs, Prefetch ahead, Pair *result) {
    if (rows <= FLAT_ROWS) __builtin_unreachable();
    Reader reader = {weights};
    Pair sums[TILE_ROWS];
    clear_tile(sums, rows);
    for (size_t input = 0; input + LANES <= inputs; input += LANES, operand += OPERAND_BLOCK) {
        read_scales(&reader, type, input);
        UNROLL for (size_t lane = 0; lane < LANES; lane++) {
            if (lane % FAR_INPUTS == 0) fetch_far(type, &ahead);
            fetch_near(type, operand, lane, reader.line);
            add_to_tile(sums, rows, operand + lane, read_line(&reader, type));
        }
    }
    NO_UNROLL for (size_t lane = 0; lane < inputs % LANES; lane++)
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
    ahead.address += end - first > 1 ? bytes : PAGE_BYTES;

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
    gather_rows(&job->op, first, end - first, operand_of(job, tile));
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

/* Only a flat product waits on memory alone, and so gains from weights that were read ahead. */
static bool expect(Pool *pool, const Expected *op) {
    const Matrix *matrix = &op->matrix;
    size_t bytes = ceil_div(matrix->outputs, TILE_COLUMNS) * panel_bytes(matrix) / FLAT_PANELS;
    if (op->rows <= FLAT_ROWS) pool_read_ahead(pool, (Streams){matrix->panels, bytes, FLAT_PANELS});
    return true;
}
