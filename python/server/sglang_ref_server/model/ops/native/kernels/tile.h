/* The inner step of every matrix product: a few rows by two vectors of sums, held in registers. */
#pragma once

#include "vector.h"

#define TILE_COLUMNS (2 * LANES)
#ifdef __SANITIZE_ADDRESS__
#define UNROLL /* Unrolled loops take many times as long to build with the sanitizer's checks. */
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif
#define NO_UNROLL _Pragma("GCC unroll 1")
#define FETCH_TO_LEVEL_1(address) __builtin_prefetch((const void *)(address), 0, 3)
#define FETCH_TO_LEVEL_2(address) __builtin_prefetch((const void *)(address), 0, 2)

typedef struct {
    vec low, high;
} Pair;

/* A tile's left operand is stored as [depth / LANES, TILE_ROWS, LANES]. It is written a vector at a
 * time, and the rows of one step lie at fixed offsets from one pointer. */
#define OPERAND_BLOCK (TILE_ROWS * LANES)

INLINE size_t operand_floats(size_t depth) { return round_up(depth, LANES) * TILE_ROWS; }

INLINE void clear_tile(Pair *sums, int rows) {
    UNROLL for (int row = 0; row < rows; row++) sums[row] = (Pair){{0}, {0}};
}

/* Adds a * b to a sum in its own register. Left alone, GCC moves sums about and interleaves steps
 * until it runs out of registers, which costs a full tile a quarter of its speed. */
INLINE void add_product(vec *sum, vec a, vec b) {
#ifdef TARGET
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(*sum) : "v"(a), "v"(b));
#else
    *sum = multiply_add(a, b, *sum);
#endif
}

INLINE void add_to_tile(Pair *sums, int rows, const float *operand, Pair right) {
    UNROLL for (int row = 0; row < rows; row++) {
        vec left = splat(operand[row * LANES]);
        add_product(&sums[row].low, left, right.low);
        add_product(&sums[row].high, left, right.high);
    }
}

INLINE void store_pair(float *to, Pair pair, size_t left) {
    store_some(to, pair.low, left);
    if (left > LANES) store_some(to + LANES, pair.high, left - LANES);
}

/* Calls `function(rows, ...)` with a constant, so that its sums can stay in registers. */
#define ROWS_CASE(rows, function, ...) \
    case rows: rows <= TILE_ROWS ? function(rows, __VA_ARGS__) : __builtin_unreachable(); break;
#define WITH_CONSTANT_ROWS(rows, ...)                                                    \
    switch (rows) {                                                                      \
        ROWS_CASE(1, __VA_ARGS__) ROWS_CASE(2, __VA_ARGS__) ROWS_CASE(3, __VA_ARGS__)    \
        ROWS_CASE(4, __VA_ARGS__) ROWS_CASE(5, __VA_ARGS__) ROWS_CASE(6, __VA_ARGS__)    \
        ROWS_CASE(7, __VA_ARGS__) ROWS_CASE(8, __VA_ARGS__) ROWS_CASE(9, __VA_ARGS__)    \
        ROWS_CASE(10, __VA_ARGS__) ROWS_CASE(11, __VA_ARGS__) ROWS_CASE(12, __VA_ARGS__) \
        default: __builtin_unreachable();                                                \
    }
