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
    size_t room; /* Each part of the scratch memory has room for this many positions. */
} AttentionJob;

typedef struct {
    size_t head_dim;
    size_t start, end; /* The rows see only these positions. `start` is rounded down to a block. */
    float *queries, *scores; /* Both have the operand layout of tile.h. */
    /* The blocks begin at `start`. The last one repeats, for loads that run ahead. */
    const float **blocks;
} Tile;

#define SPARE_BLOCKS 4

INLINE size_t slot_of(const Attention *op, size_t span, uint32_t position) {
    uint32_t size = op->page_size;
    size_t page = op->page_table[span * op->table_width + position / size];
    return page * size + position % size;
}

/* Where a page is not whole blocks, the tile works on a copy of its keys and values in `spare`. */
static void find_blocks(Tile *tile, const Attention *op, size_t span, size_t kv_head,
                        float *spare) {
    Cache copy = {spare, 1, 1, tile->head_dim};
    size_t count = 0;
    for (size_t position = tile->start; position < tile->end; position += BLOCK_SLOTS) {
        tile->blocks[count++] = op->page_size % BLOCK_SLOTS
                                    ? block_of(&copy, position - tile->start, 0)
                                    : block_of(&op->cache, slot_of(op, span, position), kv_head);
    }
    for (size_t extra = 0; extra < SPARE_BLOCKS; extra++)
        tile->blocks[count + extra] = tile->blocks[count - 1];
    if (op->page_size % BLOCK_SLOTS == 0) return;
    for (size_t position = tile->start; position < tile->end; position++) {
        size_t from = slot_of(op, span, position), to = position - tile->start;
        const float *key = key_of(&op->cache, from, kv_head);
        for (size_t at = 0; at < tile->head_dim * BLOCK_SLOTS; at += BLOCK_SLOTS)
            key_of(&copy, to, 0)[at] = key[at];
        memcpy(value_of(&copy, to, 0), value_of(&op->cache, from, kv_head),
               tile->head_dim * sizeof(float));
    }
}

/* `offset` counts positions from the tile's start. Keys past its end are arbitrary. */
INLINE const float *keys_at(const Tile *tile, size_t offset) {
    return tile->blocks[offset / BLOCK_SLOTS] + offset % BLOCK_SLOTS;
}

INLINE const float *values_at(const Tile *tile, size_t offset) {
    const float *block = tile->blocks[offset / BLOCK_SLOTS];
    return block + (BLOCK_SLOTS + offset % BLOCK_SLOTS) * tile->head_dim;
}

INLINE void score(int rows, const Tile *tile) {
    float *scores = tile->scores;
    for (size_t offset = 0; offset < tile->end - tile->start; offset += TILE_COLUMNS) {
        const float *low = keys_at(tile, offset), *high = keys_at(tile, offset + LANES);
        const float *next_low = keys_at(tile, offset + TILE_COLUMNS);
        const float *next_high = keys_at(tile, offset + TILE_COLUMNS + LANES);
        Pair sums[TILE_ROWS];
        clear_tile(sums, rows);
        const float *operand = tile->queries;
        size_t at = 0;
        for (size_t done = 0; done < tile->head_dim; done += LANES, operand += OPERAND_BLOCK) {
            const float *end = operand + least(LANES, tile->head_dim - done);
            for (const float *left = operand; left < end; left++, at += BLOCK_SLOTS) {
                FETCH_TO_LEVEL_1(next_low + at);
                if (sizeof(vec) == CACHE_LINE) FETCH_TO_LEVEL_1(next_high + at);
                add_to_tile(sums, rows, left, (Pair){load(low + at), load(high + at)});
            }
        }
        UNROLL for (int row = 0; row < rows; row++) {
            store(scores + row * LANES, sums[row].low);
            store(scores + OPERAND_BLOCK + row * LANES, sums[row].high);
        }
        scores += 2 * OPERAND_BLOCK;
    }
}

/* Turns one row's scores into weights, and returns their sum. The row sees the positions from
 * `first` to `last`. */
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
    float peak = largest_lane(largest), scale = 1 / sqrtf(tile->head_dim);
    for (size_t index = 0; index < vectors; index++) {
        float *own = scores + index * OPERAND_BLOCK;
        vec weights = exp_of_negative((load(own) - peak) * scale);
        store(own, weights);
        total += weights;
    }
    return sum_of_lanes(total);
}

INLINE void mix(int rows, const Tile *tile, size_t first_dimension, Pair *result) {
    size_t length = tile->end - tile->start;
    const float *operand = tile->scores;
    Pair sums[TILE_ROWS];
    clear_tile(sums, rows);
    for (size_t offset = 0; offset < length; offset += LANES, operand += OPERAND_BLOCK) {
        const float *values = values_at(tile, offset), *next = values_at(tile, offset + 2 * LANES);
        const float *end = operand + least(LANES, length - offset);
        size_t at = first_dimension;
        for (const float *left = operand; left < end; left++, at += tile->head_dim) {
            FETCH_TO_LEVEL_1(next + at);
            if (sizeof(vec) == CACHE_LINE) FETCH_TO_LEVEL_1(next + at + LANES);
            add_to_tile(sums, rows, left, (Pair){load(values + at), load(values + at + LANES)});
        }
    }
    UNROLL for (int row = 0; row < rows; row++) result[row] = sums[row];
}

INLINE size_t first_seen(const Attention *op, size_t position) {
    return op->window && position >= op->window ? position + 1 - op->window : 0;
}

static void attend_tile(const void *argument, size_t item, size_t thread) {
    const AttentionJob *job = argument;
    const Attention *op = &job->op;
    TilePlace place = job->places[item % job->tiles];
    size_t head_dim = op->cache.head_dim, group = op->cache.heads / op->cache.kv_heads;
    size_t kv_head = item / job->tiles;
    Tile tile = {head_dim, .queries = job->scratch + thread * job->floats_per_thread};
    tile.scores = tile.queries + operand_floats(head_dim);
    tile.blocks = (const float **)(tile.scores + operand_floats(job->room));

    size_t positions[TILE_ROWS], offsets[TILE_ROWS];
    for (size_t row = 0; row < place.rows; row++) {
        size_t pair = place.first_pair + row, token = op->first_rows[place.span] + pair / group;
        positions[row] = op->lengths[place.span] - (op->first_rows[place.span + 1] - token);
        offsets[row] = (token * op->cache.heads + kv_head * group + pair % group) * head_dim;
        set_operand_row(tile.queries, row, op->queries + offsets[row], head_dim);
        if (row == 0) tile.start = first_seen(op, positions[row]) / BLOCK_SLOTS * BLOCK_SLOTS;
        tile.end = positions[row] + 1;
    }
    find_blocks(&tile, op, place.span, kv_head, (float *)tile.blocks + job->room);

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

    AttentionJob job = {*op, .room = round_up(longest, TILE_COLUMNS) + SPARE_BLOCKS * BLOCK_SLOTS};
    size_t copied = op->page_size % BLOCK_SLOTS ? 2 * head_dim : 0;
    /* A thread's scratch memory has the queries, the scores, the block list, and the copy of KV. */
    job.floats_per_thread =
        round_up(operand_floats(head_dim) + job.room * (TILE_ROWS + 1 + copied), CACHE_LINE);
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
