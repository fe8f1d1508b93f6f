/* Root-mean-square norm. */
#pragma once

#include "rows.h"
#include "vector.h"

/* `out` may be `x`. */
static void normalise(const float *x, const float *weight, float *out, size_t width, float eps) {
    vec squares = {0};
    for (size_t at = 0; at < width; at += LANES) {
        vec value = load_some(x + at, width - at, 0);
        squares = multiply_add(value, value, squares);
    }
    float scale = 1 / sqrtf(sum_of_lanes(squares) / width + eps);
    for (size_t at = 0; at < width; at += LANES) {
        size_t left = width - at;
        vec scaled = load_some(x + at, left, 0) * scale;
        store_some(out + at, scaled * load_some(weight + at, left, 0), left);
    }
}

static void normalise_row(const void *argument, size_t row) {
    const Norm *op = argument;
    normalise(op->x + row * op->width, op->weight, op->out + row * op->width, op->width, op->eps);
}

static bool rms_norm(Pool *pool, const Norm *op) {
    return for_each_row(pool, normalise_row, op, op->rows, op->width);
}
