/* A product copies its rows into the layout of tile.h, and can norm or gate them on the way. The
 * values are those of the separate ops, bit for bit. */
#pragma once

#include "gate.h"
#include "norm.h"
#include "tile.h"

/* Fills a tile's operand from start to end, so its rows are read side by side. `op` is a copy,
 * which the compiler knows that no store changes. */
INLINE void gather_kind(int kind, Linear op, size_t first_row, size_t rows, float *operand) {
    size_t width = op.matrix.inputs;
    size_t stride = kind == SILU_GATE || kind == GELU_GATE ? 2 * width : width;
    const float *first = op.x + first_row * stride;
    float scales[TILE_ROWS];
    for (size_t row = 0; kind == RMS_NORM && row < rows; row++)
        scales[row] = inverse_rms(first + row * stride, width, op.before.eps);
    for (size_t at = 0; at < width; at += LANES, operand += OPERAND_BLOCK) {
        const float *x = first;
        for (size_t row = 0; row < rows; row++, x += stride)
            store(operand + row * LANES,
                  kind == NOTHING    ? load_some(x + at, width - at, 0)
                  : kind == RMS_NORM ? normalised(x, op.before.weight, scales[row], at, width)
                                     : gated(x, kind == GELU_GATE, at, width));
    }
}

static void gather_rows(const Linear *op, size_t first_row, size_t rows, float *operand) {
    switch (op->before.kind) {
        case NOTHING: gather_kind(NOTHING, *op, first_row, rows, operand); break;
        case RMS_NORM: gather_kind(RMS_NORM, *op, first_row, rows, operand); break;
        case SILU_GATE: gather_kind(SILU_GATE, *op, first_row, rows, operand); break;
        case GELU_GATE: gather_kind(GELU_GATE, *op, first_row, rows, operand); break;
    }
}

/* Returns the work of gathering one float, in copies of a float. */
INLINE size_t gathering_cost(const Linear *op) {
    return op->before.kind == NOTHING ? 1 : op->before.kind == RMS_NORM ? 2 : 4;
}
