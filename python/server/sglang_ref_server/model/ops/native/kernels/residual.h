/* Ops that change the hidden states in place. */
#pragma once

#include "norm.h"
#include "rows.h"
#include "vector.h"

static void scale_row(const void *argument, size_t row) {
    const Scale *op = argument;
    for (size_t at = row * op->width; at < (row + 1) * op->width; at++) op->x[at] *= op->factor;
}

static bool scale_rows(Pool *pool, const Scale *op) {
    return for_each_row(pool, scale_row, op, op->rows, op->width);
}

static void add_multiple(float *sums, const float *values, float factor, size_t width) {
    for (size_t at = 0; at < width; at += LANES) {
        size_t left = width - at;
        vec value = load_some(values + at, left, 0), sum = load_some(sums + at, left, 0);
        store_some(sums + at, multiply_add(value, splat(factor), sum), left);
    }
}

static void add_normalised_row(const void *argument, size_t row) {
    const AddNorm *op = argument;
    float *x = op->x + row * op->width;
    normalise(x, op->weight, x, op->width, op->eps);
    add_multiple(op->sums + row * op->width, x, 1, op->width);
}

static bool add_rms_norm(Pool *pool, const AddNorm *op) {
    return for_each_row(pool, add_normalised_row, op, op->rows, op->width);
}
