/* Root-mean-square norm. */
#pragma once

#include "rows.h"
#include "vector.h"

INLINE float inverse_rms(const float *x, size_t width, float eps) {
    vec squares = {0};
    for (size_t at = 0; at < width; at += LANES) {
        vec value = load_some(x + at, width - at, 0);
        squares = multiply_add(value, value, squares);
    }
    return 1 / sqrtf(sum_of_lanes(squares) / width + eps);
}

INLINE vec normalised(const float *x, const float *weight, float scale, size_t at, size_t width) {
    return load_some(x + at, width - at, 0) * scale * load_some(weight + at, width - at, 0);
}

/* `out` may be `x`. */
static void normalise(const float *x, const float *weight, float *out, size_t width, float eps) {
    float scale = inverse_rms(x, width, eps);
    for (size_t at = 0; at < width; at += LANES)
        store_some(out + at, normalised(x, weight, scale, at, width), width - at);
}

static void normalise_row(const void *argument, size_t row) {
    const Norm *op = argument;
    normalise(op->x + row * op->width, op->weight, op->out + row * op->width, op->width, op->eps);
}

static bool rms_norm(Pool *pool, const Norm *op) {
    return for_each_row(pool, normalise_row, op, op->rows, op->width);
}
