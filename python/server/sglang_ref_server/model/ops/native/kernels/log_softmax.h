/* The log-softmax of each row divided by its temperature. */
#pragma once

#include "rows.h"
#include "vector.h"

static float largest_of(const float *values, size_t width) {
    vec largest = splat(-INFINITY);
    for (size_t at = 0; at < width; at += LANES)
        largest = larger(load_some(values + at, width - at, -INFINITY), largest);
    return largest_lane(largest);
}

static void log_softmax_row(const void *argument, size_t row) {
    const LogSoftmax *op = argument;
    size_t width = op->width;
    const float *logits = op->logits + row * width;
    float *out = op->out + row * width;
    float peak = largest_of(logits, width), temperature = op->temperatures[row];

    /* This is Kahan's sum. Beside the peak's 1, a plain sum would drop a vocabulary's long tail. */
    vec total = {0}, excess = {0};
    for (size_t at = 0; at < width; at += LANES) {
        vec scaled = (load_some(logits + at, width - at, -INFINITY) - peak) / temperature;
        store_some(out + at, scaled, width - at);
        vec term = exp_of_negative(scaled) - excess, sum = total + term;
        excess = (sum - total) - term;
        total = sum;
    }
    float log_total = logf(sum_of_lanes(total));
    for (size_t at = 0; at < width; at += LANES)
        store_some(out + at, load_some(out + at, width - at, 0) - log_total, width - at);
}

static bool log_softmax(Pool *pool, const LogSoftmax *op) {
    return for_each_row(pool, log_softmax_row, op, op->rows, op->width);
}
