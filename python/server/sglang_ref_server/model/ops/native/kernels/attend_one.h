/* Attention for one new token of each sample, over keys and values in the caller's own layout. */
#pragma once

#include "tile.h"
#include "vector.h"

typedef struct {
    AttendOne op;
    float *scores; /* Each thread has room here for the scores of an item's heads. */
    size_t heads_per_item, score_floats;
} AttendOneJob;

INLINE const float *row_of(const Strided *array, size_t sample, size_t head, size_t token) {
    return array->start + sample * array->sample + head * array->head + token * array->token;
}

INLINE float dot(const float *a, const float *b, size_t width) {
    vec sums = {0};
    for (size_t at = 0; at < width; at += LANES)
        sums = multiply_add(load_some(a + at, width - at, 0), load_some(b + at, width - at, 0), sums);
    return sum_of_lanes(sums);
}

/* If every score is minus infinity, all shares are 0, as in torch. */
static void scores_to_shares(float *scores, size_t count) {
    vec tops = splat(-FLT_MAX), sums = {0};
    for (size_t at = 0; at < count; at += LANES)
        tops = larger(tops, load_some(scores + at, count - at, -INFINITY));
    float top = largest_lane(tops);
    for (size_t at = 0; at < count; at += LANES) {
        vec powers = exp_of_negative(load_some(scores + at, count - at, -INFINITY) - top);
        store(scores + at, powers);
        sums += powers;
    }
    float sum = sum_of_lanes(sums), scale = sum == 0 ? 0 : 1 / sum;
    for (size_t at = 0; at < count; at += LANES) store(scores + at, load(scores + at) * scale);
}

/* A token's heads are adjacent in the pools, so an item takes several, and goes token by token. */
static void attend_heads(const void *argument, size_t item, size_t thread) {
    const AttendOneJob *job = argument;
    const AttendOne *op = &job->op;
    size_t per_sample = ceil_div(op->heads, job->heads_per_item), sample = item / per_sample;
    size_t first = item % per_sample * job->heads_per_item, width = op->value_dim;
    size_t count = least(job->heads_per_item, op->heads - first), group = op->heads / op->kv_heads;
    const float *queries = op->queries + (sample * op->heads + first) * op->key_dim;
    float *scores = job->scores + thread * job->heads_per_item * job->score_floats;
    float *out = op->out + (sample * op->heads + first) * width;
    for (size_t token = 0; token < op->tokens; token++) {
        bool is_seen = !op->seen || op->seen[sample * op->tokens + token];
        for (size_t head = 0; head < count; head++) {
            const float *key = row_of(&op->keys, sample, (first + head) / group, token);
            scores[head * job->score_floats + token] =
                is_seen ? dot(queries + head * op->key_dim, key, op->key_dim) * op->scale : -INFINITY;
        }
    }
    for (size_t head = 0; head < count; head++)
        scores_to_shares(scores + head * job->score_floats, op->tokens);
    memset(out, 0, count * width * sizeof(float));
    for (size_t token = 0; token < op->tokens; token++) {
        if (op->seen && !op->seen[sample * op->tokens + token]) continue;
        for (size_t head = 0; head < count; head++) {
            const float *value = row_of(&op->values, sample, (first + head) / group, token);
            vec share = splat(scores[head * job->score_floats + token]);
            float *sums = out + head * width;
            for (size_t at = 0, left = width; at < width; at += LANES, left -= LANES) {
                vec old = load_some(sums + at, left, 0);
                store_some(sums + at, multiply_add(share, load_some(value + at, left, 0), old), left);
            }
        }
    }
}

static bool attend_one(Pool *pool, const AttendOne *op) {
    size_t threads = pool_threads(pool), heads = ceil_div(op->heads, ceil_div(threads, op->samples));
    size_t floats = round_up(op->tokens, LANES);
    float *scores = pool_scratch(pool, threads * heads * floats * sizeof(float));
    if (!scores) return false;
    AttendOneJob job = {*op, scores, heads, floats};
    pool_run(pool, attend_heads, &job, op->samples * ceil_div(op->heads, heads));
    return true;
}
