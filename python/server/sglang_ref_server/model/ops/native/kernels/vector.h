/* LANES floats at a time, in the vector types of GCC and Clang. */
#pragma once

#define INLINE static inline __attribute__((always_inline))

typedef float vec __attribute__((vector_size(LANES * sizeof(float))));
/* Comparing two vecs gives a mask. */
typedef int32_t mask __attribute__((vector_size(sizeof(vec))));
typedef uint32_t bits __attribute__((vector_size(sizeof(vec))));

INLINE vec splat(float value) { return value - (vec){0}; }

INLINE vec load(const void *from) {
    vec value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE void store(float *to, vec value) { memcpy(to, &value, sizeof value); }

/* At the end of a row only `left` floats exist, and `fill` stands in for the others. */
INLINE vec load_some(const float *from, size_t left, float fill) {
    if (left >= LANES) return load(from);
    float lanes[LANES];
    for (size_t lane = 0; lane < LANES; lane++) lanes[lane] = lane < left ? from[lane] : fill;
    return load(lanes);
}

INLINE void store_some(float *to, vec value, size_t left) {
    if (left >= LANES) return store(to, value);
    float lanes[LANES];
    store(lanes, value);
    memcpy(to, lanes, left * sizeof(float));
}

INLINE vec choose(mask where, vec yes, vec no) {
    return (vec)((where & (mask)yes) | (~where & (mask)no));
}

INLINE mask lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (mask)load(numbers);
}

INLINE vec multiply_add(vec a, vec b, vec c) {
#ifdef FUSED_MULTIPLY_ADD
    return FUSED_MULTIPLY_ADD(a, b, c);
#else
    return a * b + c;
#endif
}

INLINE vec larger(vec a, vec b) {
#ifdef LARGER
    return LARGER(a, b);
#else
    return choose(a > b, a, b);
#endif
}

INLINE bool any(mask where) {
#ifdef ANY
    return ANY(where);
#else
    return where[0] | where[1] | where[2] | where[3];
#endif
}

INLINE vec load_float16(const uint16_t *from) {
#ifdef LOAD_FLOAT16
    return LOAD_FLOAT16(from);
#else
    bits half = {from[0], from[1], from[2], from[3]};
    bits magnitude = (half & 0x7FFF) << 13;
    vec finite = (vec)magnitude * 0x1p112f; /* The exponents' biases are 15 and 127. */
    vec value = choose((half & 0x7C00) == 0x7C00, (vec)(magnitude | 0x7F800000), finite);
    return (vec)((bits)value | (half & 0x8000) << 16);
#endif
}

INLINE vec load_int8(const int8_t *from) {
#ifdef LOAD_INT8
    return LOAD_INT8(from);
#else
    return __builtin_convertvector((mask){from[0], from[1], from[2], from[3]}, vec);
#endif
}

INLINE float sum_of_lanes(vec value) {
    float lanes[LANES];
    store(lanes, value);
#pragma GCC unroll 4
    for (size_t half = LANES / 2; half > 0; half /= 2)
        for (size_t lane = 0; lane < half; lane++) lanes[lane] += lanes[lane + half];
    return lanes[0];
}

INLINE float largest_lane(vec value) {
    float largest = value[0];
    for (size_t lane = 1; lane < LANES; lane++)
        largest = value[lane] > largest ? value[lane] : largest;
    return largest;
}

/* Computes e^x for x <= 0, within two units in the last place. NaN stays NaN. */
INLINE vec exp_of_negative(vec x) {
    const float zero_below = -80.0f;    /* This keeps later products clear of slow subnormals. */
    const float rounder = 0x1.8p23f;    /* Adding it leaves a whole number in the lowest bits. */
    const float ln2_high = 0x1.63p-1f;  /* It is so short that its multiples are exact. */
    const float ln2_low = -2.12194440e-4f;
    const float log2_e = 1.44269504f;
    static const float taylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f};

    vec shifted = multiply_add(x, splat(log2_e), splat(rounder));
    vec twos = shifted - rounder;
    vec rest = multiply_add(twos, splat(-ln2_low), multiply_add(twos, splat(-ln2_high), x));
    vec series = splat(1.f / 5040);
#pragma GCC unroll 7
    for (size_t term = 0; term < 7; term++)
        series = multiply_add(series, rest, splat(taylor[term]));
    vec power_of_two = (vec)(((bits)shifted + 127) << 23);
    return choose(x < zero_below, splat(0), series * power_of_two);
}
