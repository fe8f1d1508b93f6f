/* Divides a batch's attention into bands. A row is a token's query for one head, and a band is
 * rows of one KV head that read keys and values together. Spans whose page tables begin alike
 * share a band, so that their common prefix is read once.
 *
 * The plan is made from the tables in every call, so a graph's replay follows the current ones. */
#pragma once

#include "vector.h"

/* Consecutive rows of one span. They see positions from `start`, a block's first, up to `end`. */
typedef struct {
    size_t span, first_row, rows, start, end;
} Part;

/* All parts have the same slots before position `shared`, which is the first of a block. */
typedef struct {
    const Part *parts;
    size_t part_count, rows, start, shared;
} Band;

typedef struct {
    const int32_t *pages;
    size_t page_count, span;
} SpanPages;

INLINE size_t heads_per_kv_head(const Attention *op) {
    return op->cache.heads / op->cache.kv_heads;
}

INLINE size_t position_of(const Attention *op, size_t span, size_t row) {
    size_t tokens = op->first_rows[span + 1] - op->first_rows[span];
    return op->lengths[span] - tokens + row / heads_per_kv_head(op);
}

INLINE size_t first_seen(const Attention *op, size_t position) {
    return op->window && position >= op->window ? position + 1 - op->window : 0;
}

static size_t common_pages(const int32_t *one, const int32_t *other, size_t limit) {
    size_t count = 0;
    while (count < limit && one[count] == other[count]) count++;
    return count;
}

static int compare_pages(const void *left, const void *right) {
    const SpanPages *one = left, *other = right;
    size_t limit = least(one->page_count, other->page_count);
    size_t at = common_pages(one->pages, other->pages, limit);
    if (at < limit) return one->pages[at] < other->pages[at] ? -1 : 1;
    return (one->page_count > limit) - (other->page_count > limit);
}

static Part part_of(const Attention *op, size_t span, size_t first_row, size_t rows) {
    size_t start = first_seen(op, position_of(op, span, first_row)) / BLOCK_SLOTS * BLOCK_SLOTS;
    return (Part){span, first_row, rows, start, position_of(op, span, first_row + rows - 1) + 1};
}

/* Adds the part to the band if that saves reading. The part must follow the band's in memory. */
static bool join(const Attention *op, Band *band, const Part *part) {
    const Part *last = part - 1;
    size_t limit = least(part->end, band->part_count > 1 ? band->shared : last->end);
    size_t pages = common_pages(op->page_table + last->span * op->table_width,
                                op->page_table + part->span * op->table_width,
                                ceil_div(limit, op->page_size));
    size_t shared = least(pages * op->page_size, limit) / BLOCK_SLOTS * BLOCK_SLOTS;
    /* A short prefix in common with one more span is not worth the loss of a long one. */
    if (shared <= most(band->start, part->start) || shared < band->shared / 2) return false;
    *band = (Band){band->parts, band->part_count + 1, band->rows + part->rows,
                   least(band->start, part->start), shared};
    return true;
}

/* A part ends either its span or a full band. */
INLINE size_t most_parts(const Attention *op, size_t band_rows) {
    return op->spans + op->first_rows[op->spans] * heads_per_kv_head(op) / band_rows;
}

/* Fills `bands` and `parts`, and returns the number of bands. `order` has room for the spans. */
static size_t plan_bands(const Attention *op, size_t band_rows, SpanPages *order, Part *parts,
                         Band *bands) {
    for (size_t span = 0; span < op->spans; span++)
        order[span] = (SpanPages){op->page_table + span * op->table_width,
                                  ceil_div(op->lengths[span], op->page_size), span};
    qsort(order, op->spans, sizeof *order, compare_pages);

    size_t count = 0;
    for (size_t index = 0; index < op->spans; index++) {
        size_t span = order[index].span;
        size_t rows = (op->first_rows[span + 1] - op->first_rows[span]) * heads_per_kv_head(op);
        for (size_t done = 0; done < rows; done += parts++->rows) {
            size_t room = count ? band_rows - bands[count - 1].rows : 0;
            if (room) {
                *parts = part_of(op, span, done, least(room, rows - done));
                if (join(op, &bands[count - 1], parts)) continue;
            }
            *parts = part_of(op, span, done, least(band_rows, rows - done));
            bands[count++] = (Band){parts, 1, parts->rows, parts->start, 0};
        }
    }
    return count;
}
