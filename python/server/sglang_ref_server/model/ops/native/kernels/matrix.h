/* Weights in panels of TILE_COLUMNS outputs, still in the checkpoint's type. */
#pragma once

#include "rows.h"
#include "tile.h"

/* A line is the weights from one input to one panel's outputs. */
INLINE size_t line_bytes(int type) { return TILE_COLUMNS * (type == FLOAT32 ? 4 : 2); }

INLINE char *panel_start(const Matrix *matrix, size_t panel) {
    return (char *)matrix->panels + panel * matrix->inputs * line_bytes(matrix->type);
}

/* bfloat16 is the top half of a float. With one output of each vector in every 32-bit word, a
 * shift and a mask widen a whole line. */
INLINE size_t place_in_line(int type, size_t column) {
    return type == BFLOAT16 ? column % LANES * 2 + column / LANES : column;
}

INLINE Pair load_line(const char *line, int type) {
    if (type == FLOAT32) return (Pair){load(line), load(line + sizeof(vec))};
    if (type == FLOAT16) {
        const uint16_t *halves = (const uint16_t *)line;
        return (Pair){load_float16(halves), load_float16(halves + LANES)};
    }
    bits words = (bits)load(line);
    return (Pair){(vec)(words << 16), (vec)(words & 0xFFFF0000)};
}

/* The last panel's unused columns repeat the last output. */
INLINE void pack_values(const Pack *op, size_t panel, size_t size) {
    const Matrix *matrix = &op->matrix;
    const char *sources[TILE_COLUMNS];
    for (size_t column = 0; column < TILE_COLUMNS; column++) {
        size_t output = least(panel * TILE_COLUMNS + column, matrix->outputs - 1);
        sources[place_in_line(matrix->type, column)] =
            (const char *)op->source + output * matrix->inputs * size;
    }
    char *to = panel_start(matrix, panel);
    for (size_t input = 0, inputs = matrix->inputs; input < inputs; input++) {
        UNROLL for (size_t place = 0; place < TILE_COLUMNS; place++, to += size)
            memcpy(to, sources[place] + input * size, size);
    }
}

static void pack_panel(const void *argument, size_t panel, size_t thread) {
    const Pack *op = argument;
    op->matrix.type == FLOAT32 ? pack_values(op, panel, 4) : pack_values(op, panel, 2);
}

static bool pack(Pool *pool, const Pack *op) {
    pool_run(pool, pack_panel, op, ceil_div(op->matrix.outputs, TILE_COLUMNS));
    return true;
}

static void look_up_row(const void *argument, size_t row) {
    const Lookup *op = argument;
    const Matrix *matrix = &op->matrix;
    size_t id = op->ids[row];
    const char *line = panel_start(matrix, id / TILE_COLUMNS);
    for (size_t input = 0; input < matrix->inputs; input++, line += line_bytes(matrix->type)) {
        float values[TILE_COLUMNS];
        store_pair(values, load_line(line, matrix->type), TILE_COLUMNS);
        op->out[row * matrix->inputs + input] = values[id % TILE_COLUMNS];
    }
}

static bool lookup(Pool *pool, const Lookup *op) {
    return for_each_row(pool, look_up_row, op, op->rows, op->matrix.inputs * TILE_COLUMNS);
}
