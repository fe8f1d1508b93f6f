/* Draws a token per row after top_k, top_p and min_p, without sorting. */
#pragma once

#include "log_softmax.h"

typedef struct {
    Draw op;
    char *scratch;
    size_t bytes_per_thread;
} DrawJob;

/* Tokens that may survive, in id order. */
typedef struct {
    float *chances;
    int32_t *ids;
    size_t count;
} Candidates;

typedef struct {
    double count, mass;
} Tally;

static void collect(Candidates *found, const float *logprobs, size_t width, DrawOptions options) {
    float likeliest = exp_of_negative(splat(largest_of(logprobs, width)))[0];
    /* Tokens below this have less than half of the mass that top_p drops, all together. */
    float hopeless = options.top_p < 1 ? (1 - options.top_p) / 2 / width : 0;
    float bar = fmaxf(fmaxf(hopeless, options.min_p * likeliest), 0x1p-126f);
    size_t count = 0;
    for (size_t at = 0; at < width; at += LANES) {
        vec chances = exp_of_negative(load_some(logprobs + at, width - at, -INFINITY));
        if (!any(chances >= bar)) continue;
        for (size_t lane = 0; lane < LANES; lane++) {
            found->chances[count] = chances[lane];
            found->ids[count] = at + lane;
            count += chances[lane] >= bar;
        }
    }
    found->count = count;
}

static Tally tally_above(const Candidates *candidates, float cut) {
    mask count = {0};
    vec mass = {0};
    for (size_t at = 0; at < candidates->count; at += LANES) {
        vec chances = load_some(candidates->chances + at, candidates->count - at, 0);
        count -= chances > cut; /* True is -1. */
        mass += choose(chances > cut, chances, splat(0));
    }
    return (Tally){sum_of_lanes(__builtin_convertvector(count, vec)), sum_of_lanes(mass)};
}

/* Says whether a token stays, given all the tokens that rank before it. */
INLINE bool stays(Tally before, DrawOptions options) {
    return before.count < options.top_k && (options.top_p >= 1 || before.mass <= options.top_p);
}

INLINE float from_bits(uint32_t pattern) {
    float value;
    memcpy(&value, &pattern, sizeof value);
    return value;
}

/* Zeroes what top_k and top_p drop. Positive floats sort like their bits, so this bisects those
 * for the least chance that stays. */
static void truncate_candidates(Candidates *candidates, DrawOptions options) {
    uint32_t low = 0, high = 0x3F800000; /* These are the bits of 0.0 and 1.0. */
    while (low < high) {
        uint32_t middle = low + (high - low) / 2;
        if (stays(tally_above(candidates, from_bits(middle)), options)) high = middle;
        else low = middle + 1;
    }
    float cut = from_bits(low);
    Tally before = tally_above(candidates, cut);
    for (size_t index = 0; index < candidates->count; index++) {
        float *chance = &candidates->chances[index];
        if (*chance == cut && stays(before, options)) /* Of tied tokens, the lowest ids stay. */
            before = (Tally){before.count + 1, before.mass + cut};
        else if (*chance <= cut) *chance = 0;
    }
}

static void draw_row(const void *argument, size_t row, size_t thread) {
    const DrawJob *job = argument;
    size_t width = job->op.width;
    DrawOptions options = job->op.options[row];
    char *scratch = job->scratch + thread * job->bytes_per_thread;
    Candidates candidates = {(float *)scratch, (int32_t *)(scratch + job->bytes_per_thread / 2)};
    collect(&candidates, job->op.logprobs + row * width, width, options);
    if (options.top_k < candidates.count || options.top_p < 1)
        truncate_candidates(&candidates, options);

    double total = 0, passed = 0;
    for (size_t index = 0; index < candidates.count; index++) total += candidates.chances[index];
    job->op.out[row] = 0; /* A row of NaN has no candidates, and gets this token. */
    for (size_t index = 0; index < candidates.count && passed <= options.uniform * total; index++) {
        passed += candidates.chances[index];
        job->op.out[row] = candidates.ids[index];
    }
}

static bool draw(Pool *pool, const Draw *op) {
    size_t bytes = 2 * round_up((op->width + 1) * sizeof(float), CACHE_LINE);
    DrawJob job = {*op, pool_scratch(pool, pool_threads(pool) * bytes), bytes};
    if (job.scratch) pool_run(pool, draw_row, &job, op->rows);
    return job.scratch;
}
