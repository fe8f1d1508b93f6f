/* silu(gate) * up. */
#pragma once

#include "rows.h"
#include "vector.h"

static void gate_row(const void *argument, size_t row) {
    const Gate *op = argument;
    size_t width = op->width;
    const float *gates = op->gate_up + row * 2 * width, *ups = gates + width;
    float *out = op->out + row * width;
    for (size_t at = 0; at < width; at += LANES) {
        vec gate = load_some(gates + at, width - at, 0), up = load_some(ups + at, width - at, 0);
        /* The sigmoid is computed from e^-|gate|, which cannot overflow. */
        vec small = exp_of_negative(choose(gate < 0, gate, -gate));
        vec silu = choose(gate < 0, gate * small, gate) / (1 + small);
        store_some(out + at, silu * up, width - at);
    }
}

static bool silu_gate(Pool *pool, const Gate *op) {
    return for_each_row(pool, gate_row, op, op->rows, 2 * op->width);
}
