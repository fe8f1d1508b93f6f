/* The gated delta rule of linear attention, token by token. Each head keeps a matrix that maps keys
 * to values. A token decays it, corrects what it holds for the token's key, and then queries it. */
#pragma once

#include "tile.h"
#include "vector.h"

/* So many vectors of a state's columns are summed at once, to hide the multiply-adds' latency. */
#define STATE_VECTORS 4
#define LENGTH_EPS 1e-6f

typedef struct {
    const float *query, *key, *value;
    float *state, *out;
    float query_scale, key_scale, decay, beta;
    size_t key_dim, value_dim;
} DeltaToken;

INLINE float inverse_length(const float *x, size_t width) {
    vec squares = splat(0);
    for (size_t at = 0; at < width; at += LANES) {
        vec some = load_some(x + at, width - at, 0);
        squares = multiply_add(some, some, squares);
    }
    return 1 / sqrtf(sum_of_lanes(squares) + LENGTH_EPS);
}

/* Updates `count` vectors of columns from `first` on. Each vector has `left` columns or more. */
INLINE void update_columns(DeltaToken token, size_t first, int count, size_t left) {
    vec sums[STATE_VECTORS] = {0}, deltas[STATE_VECTORS];
    for (size_t row = 0; row < token.key_dim; row++) {
        const float *state = token.state + row * token.value_dim + first;
        vec key = splat(token.key[row]);
        UNROLL for (int at = 0; at < count; at++)
            sums[at] = multiply_add(load_some(state + at * LANES, left, 0), key, sums[at]);
    }
    UNROLL for (int at = 0; at < count; at++) {
        vec held = sums[at] * (token.decay * token.key_scale);
        vec value = load_some(token.value + first + at * LANES, left, 0);
        deltas[at] = (value - held) * (token.beta * token.key_scale);
        sums[at] = splat(0);
    }
    for (size_t row = 0; row < token.key_dim; row++) {
        float *state = token.state + row * token.value_dim + first;
        vec key = splat(token.key[row]), query = splat(token.query[row]);
        UNROLL for (int at = 0; at < count; at++) {
            vec decayed = load_some(state + at * LANES, left, 0) * token.decay;
            vec updated = multiply_add(key, deltas[at], decayed);
            store_some(state + at * LANES, updated, left);
            sums[at] = multiply_add(updated, query, sums[at]);
        }
    }
    UNROLL for (int at = 0; at < count; at++)
        store_some(token.out + first + at * LANES, sums[at] * token.query_scale, left);
}

static void follow_head(const void *argument, size_t item, size_t thread) {
    const DeltaRule *op = argument;
    size_t sample = item / op->heads, head = item % op->heads, width = op->value_dim;
    for (size_t row = sample * op->tokens; row < (sample + 1) * op->tokens; row++) {
        size_t at = row * op->heads + head, key_at = at / (op->heads / op->key_heads) * op->key_dim;
        DeltaToken token = {
            .query = op->queries + key_at,
            .key = op->keys + key_at,
            .value = op->values + at * width,
            .state = op->states + item * op->key_dim * width,
            .out = op->out + at * width,
            .query_scale = inverse_length(op->queries + key_at, op->key_dim) / sqrtf(op->key_dim),
            .key_scale = inverse_length(op->keys + key_at, op->key_dim),
            .decay = op->decays[at],
            .beta = op->betas[at],
            .key_dim = op->key_dim,
            .value_dim = width,
        };
        size_t first = 0;
        for (; first + STATE_VECTORS * LANES <= width; first += STATE_VECTORS * LANES)
            update_columns(token, first, STATE_VECTORS, LANES);
        for (; first < width; first += LANES) update_columns(token, first, 1, width - first);
    }
}

static bool delta_rule(Pool *pool, const DeltaRule *op) {
    pool_run(pool, follow_head, op, op->samples * op->heads);
    return true;
}
