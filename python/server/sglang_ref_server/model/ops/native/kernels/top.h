/* The columns of each row's largest values, best first. NaN is largest, as in torch, so that a
 * broken row is noticed. Of equal values the lower column comes first. */
#pragma once

#include "rows.h"
#include "vector.h"

INLINE bool outranks(float value, float other) { return !isnan(other) && !(value <= other); }

static void top_row(const void *argument, size_t row) {
    const Top *op = argument;
    const float *values = op->values + row * op->width;
    int64_t *best = op->out + row * op->count;
    size_t found = 0;
    /* The bar is the worst value of a full list. Until the list is full it is NaN, which every
     * value passes. */
    float bar = NAN;
    for (size_t at = 0; at < op->width; at += LANES) {
        if (!any(~(load_some(values + at, op->width - at, -INFINITY) <= bar))) continue;
        for (size_t column = at; column < least(at + LANES, op->width); column++) {
            if (found == op->count && !outranks(values[column], bar)) continue;
            size_t place = found < op->count ? found++ : found - 1;
            for (; place > 0 && outranks(values[column], values[best[place - 1]]); place--)
                best[place] = best[place - 1];
            best[place] = column;
            if (found == op->count) bar = values[best[found - 1]];
        }
    }
}

static bool top(Pool *pool, const Top *op) {
    return for_each_row(pool, top_row, op, op->rows, op->width);
}
