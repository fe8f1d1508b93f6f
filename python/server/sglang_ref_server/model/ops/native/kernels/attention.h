/* Causal attention over pages. A band's rows go through the keys, and then through the values, a
 * chunk of positions at a time, so each chunk comes from memory once for all of them.
 *
 * A score is a chain over the head's dimensions, and an output a chain over positions, which runs
 * on from the shared prefix into the span's own pages. Position p always falls in lane p % LANES,
 * and a position that a row may not see weighs exactly 0. So a row comes out the same in any band,
 * and prefill, decoding and a warm cache agree.
 */
#pragma once

#include "attention_plan.h"
#include "cache.h"
#include "tile.h"

#define MOST_BAND_ROWS (4 * TILE_ROWS)
#define CHUNK_BLOCKS 4
#define CHUNK_SLOTS (CHUNK_BLOCKS * BLOCK_SLOTS)

typedef struct {
    Attention op;
    Band *bands;
    size_t band_count;
    float *scratch;
    size_t floats_per_thread;
} AttentionJob;

typedef struct {
    vec largest, total; /* These are of its scores, and of its weights. */
    size_t first, last; /* The row sees these positions and those between. */
    size_t offset;      /* This is its place in the op's queries and output. */
} Row;

/* One thread's state while it computes a band for one KV head. */
typedef struct {
    const Attention *op;
    size_t kv_head, head_dim, start;
    /* Queries and scores are [depth / BLOCK_SLOTS, row, BLOCK_SLOTS]. Scores begin at `start`. */
    float *queries, *scores;
    size_t block_floats;
    float *sums; /* [head_dim / TILE_COLUMNS, MOST_BAND_ROWS, TILE_COLUMNS] */
    Cache copy; /* Where a page is not whole blocks, each chunk is first copied here. */
    Row *rows;
} Work;

typedef enum { KEYS, VALUES } Half;

/* A walk over the keys or the values of a part, which counts rows from its band's first. */
typedef struct {
    Part part;
    size_t kv_head;
    Half half;
} Pass;

/* The keys or the values of the positions from `start` to `end`, and those to fetch meanwhile. */
typedef struct {
    size_t start, end;
    const float *blocks[CHUNK_BLOCKS], *ahead[CHUNK_BLOCKS];
    size_t unfetched; /* Each block of `ahead` has this many lines left to fetch. */
} Chunk;

INLINE size_t slot_of(const Attention *op, size_t span, uint32_t position) {
    uint32_t size = op->page_size;
    size_t page = op->page_table[span * op->table_width + position / size];
    return page * size + position % size;
}

INLINE const float *half_of(const Cache *cache, size_t slot, size_t kv_head, Half half) {
    return block_of(cache, slot, kv_head) + half * BLOCK_SLOTS * cache->head_dim;
}

/* Past the part's end, its last block stands in. */
INLINE void find_blocks(const Attention *op, const Pass *pass, size_t start, const float **blocks) {
    for (size_t index = 0; index < CHUNK_BLOCKS; index++) {
        size_t position = least(start + index * BLOCK_SLOTS, pass->part.end - 1);
        size_t slot = slot_of(op, pass->part.span, position);
        blocks[index] = half_of(&op->cache, slot, pass->kv_head, pass->half);
    }
}

static void copy_chunk(const Work *work, size_t span, Half half, Chunk *chunk) {
    const Cache *cache = &work->op->cache, *copy = &work->copy;
    for (size_t to = 0; to < chunk->end - chunk->start; to++) {
        size_t from = slot_of(work->op, span, chunk->start + to);
        const float *key = key_of(cache, from, work->kv_head);
        for (size_t at = 0; half == KEYS && at < work->head_dim * BLOCK_SLOTS; at += BLOCK_SLOTS)
            key_of(copy, to, 0)[at] = key[at];
        if (half == VALUES)
            memcpy(value_of(copy, to, 0), value_of(cache, from, work->kv_head),
                   work->head_dim * sizeof(float));
    }
    for (size_t index = 0; index < CHUNK_BLOCKS; index++)
        chunk->blocks[index] = half_of(copy, index * BLOCK_SLOTS, 0, half);
}

INLINE Chunk chunk_of(const Work *work, const Pass *pass, size_t start) {
    const Attention *op = work->op;
    Chunk chunk = {start, least(start + CHUNK_SLOTS, pass->part.end), .unfetched = work->head_dim};
    if (op->page_size % BLOCK_SLOTS) copy_chunk(work, pass->part.span, pass->half, &chunk);
    else find_blocks(op, pass, start, chunk.blocks);
    if (chunk.end < pass->part.end) find_blocks(op, pass, chunk.end, chunk.ahead);
    else find_blocks(op, pass + 1, pass[1].part.start, chunk.ahead);
    return chunk;
}

/* Fetches a few more lines of `ahead`: as many as one tile reads in a block of its left operand.
 * The blocks take turns, since memory is faster in several streams than in one. */
INLINE void fetch_ahead(Chunk *chunk) {
    const size_t lines = TILE_COLUMNS / CHUNK_BLOCKS;
    if (!chunk->unfetched) return;
    UNROLL for (size_t line = 0; line < lines; line++)
        UNROLL for (size_t index = 0; index < CHUNK_BLOCKS; index++)
            FETCH_TO_LEVEL_1(chunk->ahead[index] + line * BLOCK_SLOTS);
    for (size_t index = 0; index < CHUNK_BLOCKS; index++)
        chunk->ahead[index] += lines * BLOCK_SLOTS;
    chunk->unfetched -= least(lines, chunk->unfetched);
}

INLINE float *scores_at(const Work *work, size_t row, size_t position) {
    size_t block = (position - work->start) / BLOCK_SLOTS;
    return work->scores + block * work->block_floats + row * BLOCK_SLOTS + position % BLOCK_SLOTS;
}

/* The right operand of a product. A step takes a vector at `low` and one at `high`. */
typedef struct {
    const float *low, *high;
    size_t stride;
} Lines;

INLINE void add_step(int rows, Pair *sums, const float *left, Lines *lines) {
    Pair right = {load(lines->low), load(lines->high)};
    UNROLL for (int row = 0; row < rows; row++)
        add_to_tile(sums + row, 1, left + row * BLOCK_SLOTS, right);
    lines->low += lines->stride, lines->high += lines->stride;
}

/* Takes `depth` steps, but no further than the end of the left operand's block. */
INLINE void add_block(int rows, Pair *sums, const float *left, Lines *lines, size_t depth) {
    if (depth >= BLOCK_SLOTS)
        UNROLL for (size_t at = 0; at < BLOCK_SLOTS; at++) add_step(rows, sums, left + at, lines);
    else
        NO_UNROLL for (size_t at = 0; at < depth; at++) add_step(rows, sums, left + at, lines);
}

/* Keys past the chunk's end are arbitrary, and so are their scores. */
INLINE void score(int rows, const Work *work, size_t first_row, Chunk *chunk) {
    for (size_t slot = 0; slot < chunk->end - chunk->start; slot += TILE_COLUMNS) {
        size_t block = slot / BLOCK_SLOTS, high_block = (slot + LANES) / BLOCK_SLOTS;
        const float *low = chunk->blocks[block] + slot % BLOCK_SLOTS;
        const float *high = chunk->blocks[high_block] + (slot + LANES) % BLOCK_SLOTS;
        const float *queries = work->queries + first_row * BLOCK_SLOTS;
        Pair sums[TILE_ROWS];
        clear_tile(sums, rows);
        Lines keys = {low, high, BLOCK_SLOTS};
        for (size_t done = 0; done < work->head_dim; done += BLOCK_SLOTS) {
            fetch_ahead(chunk);
            add_block(rows, sums, queries, &keys, work->head_dim - done);
            queries += work->block_floats;
        }
        float *low_scores = scores_at(work, first_row, chunk->start + slot);
        float *high_scores = scores_at(work, first_row, chunk->start + slot + LANES);
        UNROLL for (int row = 0; row < rows; row++) {
            store(low_scores + row * BLOCK_SLOTS, sums[row].low);
            store(high_scores + row * BLOCK_SLOTS, sums[row].high);
        }
    }
}

/* Hides the positions that a row may not see, and notes its largest score. */
INLINE void mask_scores(Row *row, float *scores, size_t block_floats, const Chunk *chunk) {
    bool sees_all = row->first <= chunk->start && chunk->start + CHUNK_SLOTS <= row->last + 1 &&
                    chunk->start + CHUNK_SLOTS == chunk->end;
    vec largest = row->largest;
    UNROLL for (size_t slot = 0; slot < CHUNK_SLOTS; slot += LANES) {
        float *own = scores + slot / BLOCK_SLOTS * block_floats + slot % BLOCK_SLOTS;
        if (!sees_all) {
            if (chunk->start + slot >= chunk->end) break;
            mask positions = lane_numbers() + (int32_t)(chunk->start + slot);
            mask seen = (positions >= (int32_t)row->first) & (positions <= (int32_t)row->last);
            store(own, choose(seen, load(own), splat(-INFINITY)));
        }
        largest = larger(load(own), largest);
    }
    row->largest = largest;
}

/* Turns the scores of some rows into weights, and adds them to the rows' totals. */
static void weigh(Work *work, const Part *part, const Chunk *chunk) {
    float scale = 1 / sqrtf(work->head_dim);
    for (size_t position = chunk->start; position < chunk->end; position += LANES) {
        float *scores = scores_at(work, part->first_row, position);
        Row *row = work->rows + part->first_row;
        for (const Row *end = row + part->rows; row < end; row++, scores += BLOCK_SLOTS) {
            vec weights = exp_of_negative((load(scores) - row->largest) * scale);
            store(scores, weights);
            row->total += weights;
        }
    }
}

INLINE void mix(int rows, const Work *work, size_t first_row, Chunk *chunk) {
    size_t head_dim = work->head_dim, length = chunk->end - chunk->start;
    for (size_t dimension = 0; dimension < head_dim; dimension += TILE_COLUMNS) {
        Pair *kept = (Pair *)(work->sums + dimension * MOST_BAND_ROWS) + first_row, sums[TILE_ROWS];
        UNROLL for (int row = 0; row < rows; row++) sums[row] = kept[row];
        const float *weights = scores_at(work, first_row, chunk->start);
        for (size_t block = 0; block * BLOCK_SLOTS < length; block++) {
            const float *values = chunk->blocks[block] + dimension;
            Lines lines = {values, values + LANES, head_dim};
            fetch_ahead(chunk);
            add_block(rows, sums, weights, &lines, length - block * BLOCK_SLOTS);
            weights += work->block_floats;
        }
        UNROLL for (int row = 0; row < rows; row++) kept[row] = sums[row];
    }
}

/* Another pass must follow this one in memory, to be prefetched. */
static void read_pass(Work *work, const Pass *pass) {
    const Part *part = &pass->part;
    Half half = pass->half;
    size_t end_row = part->first_row + part->rows;
    size_t tile_rows = ceil_div(part->rows, ceil_div(part->rows, TILE_ROWS));
    for (size_t start = part->start; start < part->end; start += CHUNK_SLOTS) {
        Chunk chunk = chunk_of(work, pass, start);
        if (half == VALUES) weigh(work, part, &chunk);
        for (size_t row = part->first_row; row < end_row; row += tile_rows) {
            size_t rows = least(tile_rows, end_row - row);
            if (half == KEYS) WITH_CONSTANT_ROWS(rows, score, work, row, &chunk)
            else WITH_CONSTANT_ROWS(rows, mix, work, row, &chunk)
        }
        while (chunk.unfetched) fetch_ahead(&chunk);
        for (size_t row = part->first_row; half == KEYS && row < end_row; row++)
            mask_scores(&work->rows[row], scores_at(work, row, start), work->block_floats, &chunk);
    }
}

/* All rows read the shared prefix together, and then each part reads what is its own. */
static size_t list_passes(const Band *band, size_t kv_head, Half half, Pass *passes) {
    size_t count = 0;
    if (band->start < band->shared)
        passes[count++] =
            (Pass){{band->parts->span, 0, band->rows, band->start, band->shared}, kv_head, half};
    for (size_t index = 0, row = 0; index < band->part_count; row += band->parts[index++].rows) {
        Part own = band->parts[index];
        own.first_row = row, own.start = most(own.start, band->shared);
        if (own.start < own.end) passes[count++] = (Pass){own, kv_head, half};
    }
    return count;
}

static void load_rows(Work *work, const Band *band) {
    const Attention *op = work->op;
    size_t group = heads_per_kv_head(op), head_dim = work->head_dim, row = 0;
    for (const Part *part = band->parts; part < band->parts + band->part_count; part++) {
        for (size_t own = part->first_row; own < part->first_row + part->rows; own++, row++) {
            size_t token = op->first_rows[part->span] + own / group;
            size_t head = token * op->cache.heads + work->kv_head * group + own % group;
            size_t position = position_of(op, part->span, own);
            work->rows[row] =
                (Row){splat(-INFINITY), {0}, first_seen(op, position), position, head * head_dim};
            for (size_t at = 0; at < head_dim; at += LANES) {
                float *block = work->queries + at / BLOCK_SLOTS * work->block_floats;
                store(block + row * BLOCK_SLOTS + at % BLOCK_SLOTS,
                      load_some(op->queries + head * head_dim + at, head_dim - at, 0));
            }
        }
    }
    for (size_t at = 0; at < head_dim; at += TILE_COLUMNS)
        memset(work->sums + at * MOST_BAND_ROWS, 0, band->rows * sizeof(Pair));
}

/* The queries, the sums and the copy of a chunk each fit in this many floats. */
INLINE size_t buffer_floats(size_t head_dim) {
    return round_up(head_dim, CHUNK_SLOTS) * most(MOST_BAND_ROWS, 2 * CHUNK_SLOTS);
}

static void attend_band(const void *argument, size_t item, size_t thread) {
    const AttentionJob *job = argument;
    const Band *band = &job->bands[item % job->band_count];
    size_t head_dim = job->op.cache.head_dim, floats = buffer_floats(head_dim);
    float *scratch = job->scratch + thread * job->floats_per_thread;
    Row rows[MOST_BAND_ROWS];
    Work work = {
        .op = &job->op,
        .kv_head = item / job->band_count,
        .head_dim = head_dim,
        .start = band->start,
        .block_floats = band->rows * BLOCK_SLOTS,
        .copy = {scratch, 1, 1, head_dim},
        .queries = scratch + floats,
        .sums = scratch + 2 * floats,
        .scores = scratch + 3 * floats,
        .rows = rows,
    };
    Pass passes[2 * (MOST_BAND_ROWS + 1) + 1];
    size_t count = list_passes(band, work.kv_head, KEYS, passes);
    list_passes(band, work.kv_head, VALUES, passes + count);
    /* The last pass prefetches for the item that this thread most likely gets next. */
    size_t next = least(item + 1, job->band_count * job->op.cache.kv_heads - 1);
    const Band *next_band = &job->bands[next % job->band_count];
    passes[2 * count] = (Pass){*next_band->parts, next / job->band_count, KEYS};

    load_rows(&work, band);
    for (size_t index = 0; index < count; index++) read_pass(&work, passes + index);
    for (size_t row = 0; row < band->rows; row++)
        rows[row].largest = splat(largest_lane(rows[row].largest));
    for (size_t index = count; index < 2 * count; index++) read_pass(&work, passes + index);
    for (size_t row = 0; row < band->rows; row++) {
        float total = sum_of_lanes(rows[row].total);
        for (size_t at = 0; at < head_dim; at += TILE_COLUMNS) {
            Pair sums = ((Pair *)(work.sums + at * MOST_BAND_ROWS))[row];
            Pair mean = {sums.low / total, sums.high / total};
            store_pair(job->op.out + rows[row].offset + at, mean, head_dim - at);
        }
    }
}

static bool attend(Pool *pool, const Attention *op) {
    size_t threads = pool_threads(pool), longest = 0;
    for (size_t span = 0; span < op->spans; span++) longest = most(longest, op->lengths[span]);
    /* Bands are smaller where full ones would leave a thread with fewer than two. */
    size_t all_rows = op->first_rows[op->spans] * op->cache.heads;
    size_t band_rows = least(round_up(ceil_div(all_rows, 2 * threads), TILE_ROWS), MOST_BAND_ROWS);

    AttentionJob job = {*op};
    size_t score_floats = band_rows * (round_up(longest, BLOCK_SLOTS) + BLOCK_SLOTS);
    job.floats_per_thread = 3 * buffer_floats(op->cache.head_dim) + score_floats;
    size_t floats = threads * job.floats_per_thread, parts = most_parts(op, band_rows);
    size_t plan_bytes = parts * (sizeof(Band) + sizeof(Part)) + op->spans * sizeof(SpanPages);
    job.scratch = pool_scratch(pool, floats * sizeof(float) + plan_bytes);
    if (!job.scratch) return false;
    job.bands = (Band *)(job.scratch + floats);
    Part *list = (Part *)(job.bands + parts);
    job.band_count = plan_bands(op, band_rows, (SpanPages *)(list + parts), list, job.bands);
    pool_run(pool, attend_band, &job, job.band_count * op->cache.kv_heads);
    return true;
}
