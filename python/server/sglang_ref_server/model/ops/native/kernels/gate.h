/* silu(gate) * up, and the same with GELU. */
#pragma once

#include "rows.h"
#include "vector.h"

/* The sigmoid is computed from e^-|of|, which cannot overflow. */
INLINE vec times_sigmoid(vec value, vec of) {
    vec small = exp_of_negative(choose(of < 0, of, -of));
    return choose(of < 0, value * small, value) / (1 + small);
}

INLINE vec silu(vec x) { return times_sigmoid(x, x); }

/* This is the approximation with tanh, since (1 + tanh(y)) / 2 is the sigmoid of 2y. */
INLINE vec gelu(vec x) { return times_sigmoid(x, 1.5957691216f * (x + 0.044715f * x * x * x)); }

INLINE vec gated(const float *gate_up, bool is_gelu, size_t at, size_t width) {
    vec gate = load_some(gate_up + at, width - at, 0);
    return (is_gelu ? gelu(gate) : silu(gate)) * load_some(gate_up + width + at, width - at, 0);
}

INLINE void gate_row(const Gate *op, size_t row, bool is_gelu) {
    size_t width = op->width;
    const float *gate_up = op->gate_up + row * 2 * width;
    for (size_t at = 0; at < width; at += LANES)
        store_some(op->out + row * width + at, gated(gate_up, is_gelu, at, width), width - at);
}

static void silu_row(const void *op, size_t row) { gate_row(op, row, false); }
static void gelu_row(const void *op, size_t row) { gate_row(op, row, true); }

static bool silu_gate(Pool *pool, const Gate *op) {
    return for_each_row(pool, silu_row, op, op->rows, 2 * op->width);
}

static bool gelu_gate(Pool *pool, const Gate *op) {
    return for_each_row(pool, gelu_row, op, op->rows, 2 * op->width);
}
