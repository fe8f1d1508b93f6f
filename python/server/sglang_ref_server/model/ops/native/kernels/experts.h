/* A mixture of experts. Each expert runs once, on the rows that chose it.
 *
 * The products give a row the same bits among any others, and a row adds up its experts in the
 * order of their ids. The routing happens here, so a recorded call routes anew when it is replayed.
 */
#pragma once

#include "linear.h"
#include "residual.h"
#include "top.h"

/* Renormalising the chosen experts' shares is the same as a softmax over only those. */
static void route_row(const void *argument, size_t row) {
    const Mixture *op = argument;
    top_row(&(Top){op->logits, op->chosen, op->rows, op->count, op->top_k}, row);
    const float *logits = op->logits + row * op->count;
    const int64_t *chosen = op->chosen + row * op->top_k;
    float largest = logits[chosen[0]], sum = 0;
    for (size_t at = 0; at < (op->renormalises ? op->top_k : op->count); at++)
        sum += expf(logits[op->renormalises ? (size_t)chosen[at] : at] - largest);
    for (size_t at = 0; at < op->top_k; at++)
        op->shares[row * op->top_k + at] = expf(logits[chosen[at]] - largest) / sum;
}

static bool add_expert(Pool *pool, const Mixture *op, int64_t id) {
    const Expert *expert = op->experts + id;
    size_t width = expert->down.outputs;
    size_t choices = op->rows * op->top_k, rows = 0;
    float *x = op->work, *gate_up = x + op->rows * width;
    for (size_t at = 0; at < choices; at++)
        if (op->chosen[at] == id)
            memcpy(x + rows++ * width, op->x + at / op->top_k * width, width * sizeof(float));
    if (!rows) return true;

    Linear first = {.matrix = expert->gate_up, .x = x, .out = gate_up, .rows = rows};
    Linear second = {.matrix = expert->down, .x = gate_up, .out = x, .rows = rows};
    second.before.kind = SILU_GATE;
    if (!linear(pool, &first) || !linear(pool, &second)) return false;
    for (size_t at = 0; at < choices; at++) {
        if (op->chosen[at] != id) continue;
        add_multiple(op->sums + at / op->top_k * width, x, op->shares[at], width);
        x += width;
    }
    return true;
}

static bool mix_experts(Pool *pool, const Mixture *op) {
    for_each_row(pool, route_row, op, op->rows, op->count * op->top_k);
    for (size_t id = 0; id < op->count; id++)
        if (!add_expert(pool, op, id)) return false;
    return true;
}
