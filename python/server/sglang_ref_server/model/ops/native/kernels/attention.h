/* Causal attention over pages. A tile is a few (token, head) pairs that share one KV head.
 *
 * A score is a chain over the head's dimensions, and an output a chain over positions. Position p
 * always falls in lane p % LANES, and a position that a row may not see weighs exactly 0. So a row
 * comes out the same in any tile, and prefill, decoding and a warm cache agree.
 */
#pragma once

#include "cache.h"
#include "tile.h"

typedef struct {
    size_t span, first_pair, rows;
} TilePlace;

typedef struct {
    Attention op;
    TilePlace *places;
    size_t tiles;
    float *scratch;
    size_t floats_per_thread;
} AttentionJob;

typedef struct {
    const Attention *op;
    const int32_t *pages;
    size_t kv_head;
    size_t start, end; /* The positions that any row sees; `start` is rounded down to LANES. */
    float *queries, *scores; /* Tile operands. */
    float *spare;            /* [head_dim or LANES, TILE_COLUMNS] */
} Tile;

INLINE size_t slot_of(const Tile *tile, size_t position) {
    uint32_t page_size = tile->op->page_size, place = least(position, tile->end - 1);
    return (size_t)tile->pages[place / page_size] * page_size + place % page_size;
}

/* Whether the LANES positions from a multiple of LANES are neighbours in one block. */
INLINE bool pages_hold_vectors(const Tile *tile) { return tile->op->page_size % LANES == 0; }

/* The keys of LANES positions, as [head_dim, BLOCK_SLOTS]. Lanes past the end hold anything. */
static const float *keys_from(const Tile *tile, size_t position, float *spare) {
    const Cache *cache = &tile->op->cache;
    if (pages_hold_vectors(tile))
        return key_of(cache, slot_of(tile, position) / LANES * LANES, tile->kv_head);
    for (size_t lane = 0; lane < LANES; lane++) {
        const float *key = key_of(cache, slot_of(tile, position + lane), tile->kv_head);
        for (size_t at = 0; at < cache->head_dim * BLOCK_SLOTS; at += BLOCK_SLOTS)
            spare[at + lane] = key[at];
    }
    return spare;
}

/* The values of LANES positions, as [LANES, head_dim]. */
static const float *values_from(const Tile *tile, size_t position) {
    const Cache *cache = &tile->op->cache;
    if (pages_hold_vectors(tile)) return value_of(cache, slot_of(tile, position), tile->kv_head);
    for (size_t lane = 0; lane < LANES; lane++) {
        const float *value = value_of(cache, slot_of(tile, position + lane), tile->kv_head);
        memcpy(tile->spare + lane * cache->head_dim, value, cache->head_dim * sizeof(float));
    }
    return tile->spare;
}

INLINE void score(int rows, const Tile *tile) {
    size_t head_dim = tile->op->cache.head_dim, block_floats = head_dim * BLOCK_SLOTS;
    float *scores = tile->scores;
    for (size_t position = tile->start; position < tile->end; position += TILE_COLUMNS) {
        const float *low = keys_from(tile, position, tile->spare);
        const float *high = keys_from(tile, position + LANES, tile->spare + block_floats);
        Pair sums[TILE_ROWS];
        clear_tile(sums, rows);
        const float *operand = tile->queries;
        for (size_t done = 0; done < head_dim; done += LANES, operand += OPERAND_BLOCK) {
            const float *end = operand + least(LANES, head_dim - done);
            for (const float *left = operand; left < end; left++) {
                /* The values follow the keys, and are needed next. */
                __builtin_prefetch(low + block_floats, 0, 2);
                if (LANES == BLOCK_SLOTS) __builtin_prefetch(high + block_floats, 0, 2);
                add_to_tile(sums, rows, left, (Pair){load(low), load(high)});
                low += BLOCK_SLOTS, high += BLOCK_SLOTS;
            }
        }
        UNROLL for (int row = 0; row < rows; row++) {
            store(scores + row * LANES, sums[row].low);
            store(scores + OPERAND_BLOCK + row * LANES, sums[row].high);
        }
        scores += 2 * OPERAND_BLOCK;
    }
}

/* Turns one row's scores into weights, and returns their sum. It sees `first` to `last`. */
static float weigh(const Tile *tile, size_t row, size_t first, size_t last) {
    float *scores = tile->scores + row * LANES;
    size_t vectors = ceil_div(tile->end - tile->start, LANES);
    vec largest = splat(-INFINITY), total = {0};
    for (size_t index = 0, position = tile->start; index < vectors; index++, position += LANES) {
        float *own = scores + index * OPERAND_BLOCK;
        if (position < first || position + LANES - 1 > last) {
            mask positions = lane_numbers() + (int32_t)position;
            mask seen = (positions >= (int32_t)first) & (positions <= (int32_t)last);
            store(own, choose(seen, load(own), splat(-INFINITY)));
        }
        largest = larger(load(own), largest);
    }
    float peak = largest_lane(largest), scale = 1 / sqrtf(tile->op->cache.head_dim);
    for (size_t index = 0; index < vectors; index++) {
        float *own = scores + index * OPERAND_BLOCK;
        vec weights = exp_of_negative((load(own) - peak) * scale);
        store(own, weights);
        total += weights;
    }
    return sum_of_lanes(total);
}

INLINE void mix(int rows, const Tile *tile, size_t first_dimension, Pair *result) {
    size_t head_dim = tile->op->cache.head_dim;
    const float *operand = tile->scores;
    Pair sums[TILE_ROWS];
    clear_tile(sums, rows);
    for (size_t position = tile->start; position < tile->end; position += LANES) {
        const float *value = values_from(tile, position) + first_dimension;
        const float *end = operand + least(LANES, tile->end - position);
        for (const float *left = operand; left < end; left++, value += head_dim)
            add_to_tile(sums, rows, left, (Pair){load(value), load(value + LANES)});
        operand += OPERAND_BLOCK;
    }
    UNROLL for (int row = 0; row < rows; row++) result[row] = sums[row];
}

INLINE size_t first_seen(const Attention *op, size_t position) {
    return op->window && position >= op->window ? position + 1 - op->window : 0;
}

INLINE size_t spare_floats(size_t head_dim) { return 2 * BLOCK_SLOTS * head_dim + TILE_COLUMNS; }

static void attend_tile(const void *argument, size_t item, size_t thread) {
    const AttentionJob *job = argument;
    const Attention *op = &job->op;
    TilePlace place = job->places[item % job->tiles];
    size_t head_dim = op->cache.head_dim, group = op->cache.heads / op->cache.kv_heads;
    Tile tile = {op, op->page_table + place.span * op->table_width, item / job->tiles};
    tile.queries = job->scratch + thread * job->floats_per_thread;
    tile.spare = tile.queries + operand_floats(head_dim);
    tile.scores = tile.spare + spare_floats(head_dim);

    size_t positions[TILE_ROWS], offsets[TILE_ROWS];
    for (size_t row = 0; row < place.rows; row++) {
        size_t pair = place.first_pair + row, token = op->first_rows[place.span] + pair / group;
        positions[row] = op->lengths[place.span] - (op->first_rows[place.span + 1] - token);
        offsets[row] = (token * op->cache.heads + tile.kv_head * group + pair % group) * head_dim;
        set_operand_row(tile.queries, row, op->queries + offsets[row], head_dim);
        if (row == 0) tile.start = first_seen(op, positions[row]) / LANES * LANES;
        tile.end = positions[row] + 1;
    }

    float totals[TILE_ROWS];
    WITH_CONSTANT_ROWS(place.rows, score, &tile)
    for (size_t row = 0; row < place.rows; row++)
        totals[row] = weigh(&tile, row, first_seen(op, positions[row]), positions[row]);
    for (size_t at = 0; at < head_dim; at += TILE_COLUMNS) {
        Pair sums[TILE_ROWS];
        WITH_CONSTANT_ROWS(place.rows, mix, &tile, at, sums)
        for (size_t row = 0; row < place.rows; row++) {
            Pair mean = {sums[row].low / totals[row], sums[row].high / totals[row]};
            store_pair(op->out + offsets[row] + at, mean, head_dim - at);
        }
    }
}

static bool attend(Pool *pool, const Attention *op) {
    size_t head_dim = op->cache.head_dim, group = op->cache.heads / op->cache.kv_heads;
    size_t longest = 0, most_tiles = op->spans + op->first_rows[op->spans] * group / TILE_ROWS;
    for (size_t span = 0; span < op->spans; span++) longest = most(longest, op->lengths[span]);

    AttentionJob job = {*op};
    job.floats_per_thread = round_up(
        operand_floats(head_dim) + spare_floats(head_dim) + operand_floats(longest + TILE_COLUMNS),
        CACHE_LINE);
    size_t floats = pool_threads(pool) * job.floats_per_thread;
    job.scratch = pool_scratch(pool, floats * sizeof(float) + most_tiles * sizeof(TilePlace));
    if (!job.scratch) return false;
    job.places = (TilePlace *)(job.scratch + floats);
    for (size_t span = 0; span < op->spans; span++) {
        size_t pairs = (op->first_rows[span + 1] - op->first_rows[span]) * group;
        for (size_t first = 0; first < pairs; first += TILE_ROWS)
            job.places[job.tiles++] = (TilePlace){span, first, least(TILE_ROWS, pairs - first)};
    }
    pool_run(pool, attend_tile, &job, job.tiles * op->cache.kv_heads);
    return true;
}
