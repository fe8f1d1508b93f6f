/* Where a slot's keys and values lie. See BLOCK_SLOTS. */
#pragma once

#include "vector.h"

INLINE float *block_of(const Cache *cache, size_t slot, size_t kv_head) {
    size_t block = slot / BLOCK_SLOTS * cache->kv_heads + kv_head;
    return cache->blocks + block * 2 * BLOCK_SLOTS * cache->head_dim;
}

/* The key's next dimension is BLOCK_SLOTS floats further on. */
INLINE float *key_of(const Cache *cache, size_t slot, size_t kv_head) {
    return block_of(cache, slot, kv_head) + slot % BLOCK_SLOTS;
}

INLINE float *value_of(const Cache *cache, size_t slot, size_t kv_head) {
    return block_of(cache, slot, kv_head) + (BLOCK_SLOTS + slot % BLOCK_SLOTS) * cache->head_dim;
}
