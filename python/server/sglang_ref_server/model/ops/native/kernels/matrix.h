/* Weights in panels of TILE_COLUMNS outputs, still in the checkpoint's type. */
#pragma once

#include "rows.h"
#include "tile.h"

/* Q8_0 stores a row in blocks: a float16 scale, and then a signed byte for each of 32 inputs. A
 * scale times a byte is exact in float32, so these weights give the bits of their float32 copy. */
#define Q8_INPUTS 32
#define Q8_BYTES 34

/* A line is the weights from one input to one panel's outputs. In a Q8_0 panel, a line of float16
 * scales comes before each block's lines. */
INLINE size_t line_bytes(int type) {
    return TILE_COLUMNS * (type == FLOAT32 ? 4 : type == Q8_0 ? 1 : 2);
}

INLINE size_t panel_bytes(const Matrix *matrix) {
    if (matrix->type == Q8_0) return matrix->inputs / Q8_INPUTS * Q8_BYTES * TILE_COLUMNS;
    return matrix->inputs * line_bytes(matrix->type);
}

INLINE char *panel_start(const Matrix *matrix, size_t panel) {
    return (char *)matrix->panels + panel * panel_bytes(matrix);
}

/* Runs `statement(type)` with a constant, so that each type gets a loop of its own. */
#define WITH_CONSTANT_TYPE(type, statement)       \
    switch (type) {                               \
        case FLOAT32: statement(FLOAT32) break;   \
        case FLOAT16: statement(FLOAT16) break;   \
        case BFLOAT16: statement(BFLOAT16) break; \
        default: statement(Q8_0) break;           \
    }

/* bfloat16 is the top half of a float. With one output of each vector in every 32-bit word, a
 * shift and a mask widen a whole line. */
INLINE size_t place_in_line(int type, size_t column) {
    return type == BFLOAT16 ? column % LANES * 2 + column / LANES : column;
}

static const union {
    uint32_t lanes[16];
    bits vector;
} TOP_HALVES = {{[0 ... 15] = 0xFFFF0000}};

/* The mask stays in memory, since a full AVX2 tile has no register to spare for it. */
INLINE vec top_halves(bits words) {
#ifdef TARGET
    vec halves;
    __asm__("vandps %2, %1, %0" : "=v"(halves) : "v"(words), "m"(TOP_HALVES.vector));
    return halves;
#else
    return (vec)(words & TOP_HALVES.vector);
#endif
}

INLINE Pair load_line(const char *line, int type) {
    if (type == FLOAT32) return (Pair){load(line), load(line + sizeof(vec))};
    if (type == FLOAT16) {
        const uint16_t *halves = (const uint16_t *)line;
        return (Pair){load_float16(halves), load_float16(halves + LANES)};
    }
    bits words = (bits)load(line);
    return (Pair){(vec)(words << 16), top_halves(words)};
}

/* A Reader widens a panel's lines to float32, in order. */
typedef struct {
    const char *line;
    Pair scales;
} Reader;

/* This must come before the first line of each block, and may come before any other. */
INLINE void read_scales(Reader *reader, int type, size_t input) {
    if (type != Q8_0 || input % Q8_INPUTS) return;
    reader->scales = load_line(reader->line, FLOAT16);
    reader->line += line_bytes(FLOAT16);
}

INLINE Pair read_line(Reader *reader, int type) {
    const char *line = reader->line;
    reader->line += line_bytes(type);
    if (type != Q8_0) return load_line(line, type);
    const int8_t *bytes = (const int8_t *)line;
    return (Pair){load_int8(bytes) * reader->scales.low,
                  load_int8(bytes + LANES) * reader->scales.high};
}

/* Writes a Q8_0 panel as a FLOAT32 one. */
static void widen_panel(const char *panel, size_t inputs, float *to) {
    Reader reader = {panel};
    for (size_t input = 0; input < inputs; input += Q8_INPUTS) {
        read_scales(&reader, Q8_0, input);
        UNROLL for (size_t line = 0; line < Q8_INPUTS; line++, to += TILE_COLUMNS)
            store_pair(to, read_line(&reader, Q8_0), TILE_COLUMNS);
    }
}

/* Writes one line, from `size` bytes of each row. */
INLINE char *pack_line(char *to, const char **rows, size_t offset, size_t size) {
    UNROLL for (size_t place = 0; place < TILE_COLUMNS; place++, to += size)
        memcpy(to, rows[place] + offset, size);
    return to;
}

/* The last panel's unused columns repeat the last output. */
static void pack_panel(const void *argument, size_t panel, size_t thread) {
    const Pack *op = argument;
    const Matrix *matrix = &op->matrix;
    size_t row_bytes = panel_bytes(matrix) / TILE_COLUMNS;
    const char *rows[TILE_COLUMNS];
    for (size_t column = 0; column < TILE_COLUMNS; column++) {
        size_t output = least(panel * TILE_COLUMNS + column, matrix->outputs - 1);
        rows[place_in_line(matrix->type, column)] = (const char *)op->source + output * row_bytes;
    }
    char *to = panel_start(matrix, panel);
    if (matrix->type == FLOAT32) {
        for (size_t at = 0; at < row_bytes; at += 4) to = pack_line(to, rows, at, 4);
    } else if (matrix->type == Q8_0) {
        for (size_t block = 0; block < row_bytes; block += Q8_BYTES) {
            to = pack_line(to, rows, block, 2);
            for (size_t at = 2; at < Q8_BYTES; at++) to = pack_line(to, rows, block + at, 1);
        }
    } else {
        for (size_t at = 0; at < row_bytes; at += 2) to = pack_line(to, rows, at, 2);
    }
}

static bool pack(Pool *pool, const Pack *op) {
    pool_run(pool, pack_panel, op, ceil_div(op->matrix.outputs, TILE_COLUMNS));
    return true;
}

static void look_up_row(const void *argument, size_t row) {
    const Lookup *op = argument;
    const Matrix *matrix = &op->matrix;
    size_t id = op->ids[row];
    Reader reader = {panel_start(matrix, id / TILE_COLUMNS)};
    for (size_t input = 0; input < matrix->inputs; input++) {
        float values[TILE_COLUMNS];
        read_scales(&reader, matrix->type, input);
        store_pair(values, read_line(&reader, matrix->type), TILE_COLUMNS);
        op->out[row * matrix->inputs + input] = values[id % TILE_COLUMNS];
    }
}

static bool lookup(Pool *pool, const Lookup *op) {
    return for_each_row(pool, look_up_row, op, op->rows, op->matrix.inputs * TILE_COLUMNS);
}
