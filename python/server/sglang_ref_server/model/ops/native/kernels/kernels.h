/* The ops and their arguments. Each op is compiled once per instruction set.
 *
 * A request gets the same bits in any batch, because every output is summed in an order that
 * depends only on its own row, never on the other rows, its tile or its thread. Multiply-adds are
 * written out, and the build forbids the compiler to fuse or reorder any others.
 *
 * Arrays are dense and row-major, and the caller has checked their sizes.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "pool.h"

#define CACHE_LINE 64
/* Cache slots are stored in blocks of this many: [block, kv head, keys then values]. A block's
 * keys are [head_dim, slots] and its values [slots, head_dim], so both load as whole vectors. */
#define BLOCK_SLOTS 16

typedef enum { FLOAT32, FLOAT16, BFLOAT16, Q8_0 } WeightType;

/* A matrix is stored as panels of a few outputs: [panel, input, output in the panel]. */
typedef struct {
    void *panels;
    int type;
    size_t outputs, inputs;
} Matrix;

typedef struct {
    Matrix matrix;
    const void *source; /* [outputs, inputs] */
} Pack;

typedef struct {
    Matrix matrix;
    const int32_t *ids;
    float *out;
    size_t rows;
} Lookup;

/* A product that is likely to come next. pool.h says how long its matrix must last. */
typedef struct {
    Matrix matrix;
    size_t rows;
} Expected;

/* What a product first does to its rows. Before a gate they are twice as wide as its inputs. */
typedef struct {
    enum { NOTHING, RMS_NORM, SILU_GATE, GELU_GATE } kind;
    float eps;
    const float *weight;
} Prelude;

typedef struct {
    Matrix matrix;
    const float *bias; /* The bias may be NULL. */
    const float *x;
    float *out;
    size_t rows;
    int accumulate; /* If set, the op adds to `out` instead of replacing it. */
    Prelude before;
} Linear;

typedef struct {
    const float *x, *weight;
    float *out;
    size_t rows, width;
    float eps;
} Norm;

typedef struct {
    float *x; /* The op overwrites this input. */
    const float *weight;
    float *sums;
    size_t rows, width;
    float eps;
} AddNorm;

typedef struct {
    float *x;
    size_t rows, width;
    float factor;
} Scale;

typedef struct {
    const float *gate_up;
    float *out;
    size_t rows, width; /* These are the sizes of `out`. `gate_up` is twice as wide. */
} Gate;

typedef struct {
    Matrix gate_up, down;
} Expert;

typedef struct {
    const Expert *experts;
    const float *x, *logits;
    float *sums;
    int64_t *chosen; /* The op writes [rows, top_k] here, and uses as many floats of `shares`. */
    float *shares;
    float *work; /* For each row, it has room for the inputs and the outputs of `gate_up`. */
    size_t rows, count, top_k;
    int renormalises;
} Mixture;

typedef struct {
    float *blocks; /* These are one layer's blocks, and a spare one for loads that overshoot. */
    size_t heads, kv_heads, head_dim;
} Cache;

typedef struct {
    Cache cache;
    float *qkv; /* The op overwrites this input. */
    float *queries;
    const float *query_norm, *key_norm; /* The norms may be NULL. */
    const float *rope_table;
    const int32_t *positions, *slots;
    size_t rows;
    float eps;
} Rotary;

typedef struct {
    Cache cache;
    const float *queries;
    float *out;
    const int32_t *first_rows, *lengths, *page_table;
    size_t spans, table_width, page_size;
    size_t window; /* 0 means that there is no sliding window. */
} Attention;

typedef struct {
    float *states; /* The op updates these: [sample, head, key_dim, value_dim]. */
    const float *queries, *keys; /* [sample, token, key head, key_dim] */
    const float *values;         /* [sample, token, head, value_dim], as is `out` */
    const float *decays, *betas; /* [sample, token, head] */
    float *out;
    size_t samples, tokens, key_heads, heads, key_dim, value_dim;
} DeltaRule;

typedef struct {
    const float *logits, *temperatures;
    float *out;
    size_t rows, width;
} LogSoftmax;

typedef struct {
    double top_k, top_p, min_p, uniform;
} DrawOptions;

typedef struct {
    const float *logprobs;
    const DrawOptions *options;
    int64_t *out;
    size_t rows, width;
} Draw;

typedef struct {
    const float *values;
    int64_t *out;
    size_t rows, width, count;
} Top;

/* Rows of adjacent floats. So many floats lie between two samples, two heads and two tokens. */
typedef struct {
    const float *start;
    size_t sample, head, token;
} Strided;

typedef struct {
    const float *queries; /* [samples, heads, key_dim] */
    Strided keys, values;
    const bool *seen; /* [samples, tokens], or NULL if all are seen. */
    float *out;       /* [samples, heads, value_dim] */
    size_t samples, heads, kv_heads, tokens, key_dim, value_dim;
    float scale;
} AttendOne;

typedef struct {
    float *states;        /* [samples, channels, width] has each channel's last inputs. */
    const float *x;       /* [samples, channels] */
    const float *weights; /* [channels, width] */
    const float *bias;    /* [channels], or NULL */
    float *out;           /* [samples, channels] */
    size_t samples, channels, width;
} Convolution;

/* An op returns false if memory runs out. */
typedef struct {
    const char *name;
    size_t panel_outputs;
    bool (*pack)(Pool *, const Pack *);
    bool (*lookup)(Pool *, const Lookup *);
    bool (*linear)(Pool *, const Linear *);
    bool (*expect)(Pool *, const Expected *);
    bool (*rms_norm)(Pool *, const Norm *);
    bool (*silu_gate)(Pool *, const Gate *);
    bool (*gelu_gate)(Pool *, const Gate *);
    bool (*add_rms_norm)(Pool *, const AddNorm *);
    bool (*scale)(Pool *, const Scale *);
    bool (*mix_experts)(Pool *, const Mixture *);
    bool (*rotate_and_store)(Pool *, const Rotary *);
    bool (*attend)(Pool *, const Attention *);
    bool (*attend_one)(Pool *, const AttendOne *);
    bool (*convolve)(Pool *, const Convolution *);
    bool (*delta_rule)(Pool *, const DeltaRule *);
    bool (*log_softmax)(Pool *, const LogSoftmax *);
    bool (*draw)(Pool *, const Draw *);
    bool (*top)(Pool *, const Top *);
} Kernels;

extern const Kernels avx512_kernels, avx2_kernels, portable_kernels;

static inline size_t least(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t most(size_t a, size_t b) { return a > b ? a : b; }
static inline size_t ceil_div(size_t a, size_t b) { return (a + b - 1) / b; }
static inline size_t round_up(size_t a, size_t b) { return ceil_div(a, b) * b; }
