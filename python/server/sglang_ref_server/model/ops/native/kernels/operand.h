/* A product copies its rows into the layout of tile.h, and can norm or gate them on the way. The
 * values are those of the separate ops, bit for bit. */
#pragma once

#include "gate.h"
#include "norm.h"
#include "tile.h"

/* `operand` is the place of the row's first vector in its tile. */
static void gather_row(const Linear *op, size_t row, float *operand) {
    size_t width = op->matrix.inputs;
    const float *x = op->x + row * width;
    if (op->before.kind == NOTHING) return set_operand_row(operand, 0, x, width);
    if (op->before.kind == RMS_NORM) {
        float scale = inverse_rms(x, width, op->before.eps);
        for (size_t at = 0; at < width; at += LANES)
            store(operand + at * TILE_ROWS, normalised(x, op->before.weight, scale, at, width));
        return;
    }
    const float *gate_up = op->x + row * 2 * width;
    bool is_gelu = op->before.kind == GELU_GATE;
    for (size_t at = 0; at < width; at += LANES)
        store(operand + at * TILE_ROWS, gated(gate_up, is_gelu, at, width));
}

/* Returns the work of gathering one float, in copies of a float. */
INLINE size_t gathering_cost(const Linear *op) {
    return op->before.kind == NOTHING ? 1 : op->before.kind == RMS_NORM ? 2 : 4;
}
