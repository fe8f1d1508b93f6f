/* One token of the short causal convolution that comes before linear attention, and its SiLU. */
#pragma once

#include "gate.h"
#include "rows.h"

static void convolve_sample(const void *argument, size_t sample) {
    const Convolution *op = argument;
    size_t channels = op->channels, width = op->width;
    const float *x = op->x + sample * channels, *weights = op->weights;
    float *state = op->states + sample * channels * width, *out = op->out + sample * channels;
    for (size_t channel = 0; channel < channels; channel++, state += width, weights += width) {
        float sum = op->bias ? op->bias[channel] : 0;
        for (size_t at = 0; at < width; at++) {
            state[at] = at + 1 < width ? state[at + 1] : x[channel];
            sum += state[at] * weights[at];
        }
        out[channel] = sum;
    }
    for (size_t at = 0; at < channels; at += LANES)
        store_some(out + at, silu(load_some(out + at, channels - at, 0)), channels - at);
}

static bool convolve(Pool *pool, const Convolution *op) {
    return for_each_row(pool, convolve_sample, op, op->samples, op->channels * op->width);
}
