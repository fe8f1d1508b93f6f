/* Norms and rotates queries and keys, and writes keys and values to the cache. */
#pragma once

#include "cache.h"
#include "norm.h"

/* `turn` holds the cosines, then the sines. `out` may be `head`. */
static void rotate(const float *head, const float *turn, float *out, size_t half) {
    for (size_t at = 0; at < half; at += LANES) {
        size_t left = half - at;
        vec cosine = load_some(turn + at, left, 0), sine = load_some(turn + half + at, left, 0);
        vec first = load_some(head + at, left, 0), second = load_some(head + half + at, left, 0);
        store_some(out + at, first * cosine - second * sine, left);
        store_some(out + half + at, second * cosine + first * sine, left);
    }
}

static void rotate_row(const void *argument, size_t row) {
    const Rotary *op = argument;
    const Cache *cache = &op->cache;
    size_t heads = cache->heads, kv_heads = cache->kv_heads, head_dim = cache->head_dim;
    const float *turn = op->rope_table + op->positions[row] * head_dim;
    float *head = op->qkv + row * (heads + 2 * kv_heads) * head_dim;

    for (size_t index = 0; index < heads; index++, head += head_dim) {
        if (op->query_norm) normalise(head, op->query_norm, head, head_dim, op->eps);
        rotate(head, turn, op->queries + (row * heads + index) * head_dim, head_dim / 2);
    }
    for (size_t kv_head = 0; kv_head < kv_heads; kv_head++, head += head_dim) {
        if (op->key_norm) normalise(head, op->key_norm, head, head_dim, op->eps);
        rotate(head, turn, head, head_dim / 2);
        float *key = key_of(cache, op->slots[row], kv_head);
        for (size_t at = 0; at < head_dim; at++) key[at * BLOCK_SLOTS] = head[at];
        memcpy(value_of(cache, op->slots[row], kv_head), head + kv_heads * head_dim,
               head_dim * sizeof(float));
    }
}

static bool rotate_and_store(Pool *pool, const Rotary *op) {
    /* Storing a key touches a cache line for each dimension. */
    size_t touched = (op->cache.heads + op->cache.kv_heads * BLOCK_SLOTS) * op->cache.head_dim;
    return for_each_row(pool, rotate_row, op, op->rows, touched);
}
