/* Vectors of LANES 32-bit values. An isa_*.c file defines LANES and TARGET, includes this file,
 * defines the few operations declared here, and includes loops.h. */
#pragma once

#include "isa.h"
#include "layer.h"

#define INLINE static inline __attribute__((always_inline)) TARGET
#define OUTLINE static __attribute__((noinline)) TARGET
#define UNROLL _Pragma("GCC unroll 16")

/* Named where it matters: a compiler may fuse in one loop and not in its twin for another batch. */
#ifndef MULTIPLY_ADD
#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#endif
#ifndef SUBTRACT_PRODUCT
#define SUBTRACT_PRODUCT(a, b, c) MULTIPLY_ADD(-(a), b, c)
#endif
/* Works a vector out here, where the compiler might put it off until it is used. */
#ifndef FINISH
#define FINISH(value)
#endif

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t shorts __attribute__((vector_size(4 * LANES)));
typedef int16_t signed_shorts __attribute__((vector_size(4 * LANES)));

enum { PER_TILE = TILE / LANES };
typedef floats Sums[PER_TILE];

INLINE words widen_bytes(const void *from);
INLINE words widen_shorts(const void *from);
INLINE floats widen_halves(const void *from);
INLINE void narrow_halves(void *to, floats values);
INLINE words repeat_table(const uint8_t table[16]);
/* Each byte of `nibbles`, which is below 16, picks a byte of a repeated table. */
INLINE words look_up(words table, words nibbles);
/* Adds to each lane its four codes times its four signed values; `total` reads the result. With
 * SUMS_ARE_16_BIT a lane is two sums, which saves a multiplication at every step. A block of
 * nibbles always fits; wider levels' sums may wrap, but round_segment keeps their end in range. */
INLINE ints add_products(ints sums, words codes, ints values);
INLINE ints total(ints sums);
/* Adds to each lane its two signed levels times its two signed values. */
INLINE ints add_short_products(ints sums, shorts levels, ints values);
/* The sum of each two bytes times two signed ones, where that fits. */
INLINE shorts byte_products(shorts bytes, shorts factors);
INLINE shorts high_products(shorts a, shorts b);
/* high << left | low >> right, where `left` is from 1 to 16. */
INLINE shorts shift_pairs(shorts high, int left, shorts low, int right);
/* The upper bytes of one and the lower bytes of the other. */
INLINE shorts join_bytes(shorts upper, shorts lower);
/* Each byte negated where that of `signs` is negative. */
INLINE shorts with_signs(shorts bytes, shorts signs);

INLINE floats splat(float value) { return value - (floats){0}; }
INLINE floats to_floats(ints values) { return __builtin_convertvector(values, floats); }
INLINE ints blend(ints mask, ints yes, ints no) { return (mask & yes) | (~mask & no); }
INLINE floats choose(ints mask, floats a, floats b) {
    return (floats)blend(mask, (ints)a, (ints)b);
}
INLINE floats magnitude(floats values) { return (floats)((ints)values & INT32_MAX); }

INLINE ints larger(ints a, ints b) {
    ints result;
    for (int lane = 0; lane < LANES; lane++)
        result[lane] = MAX(a[lane], b[lane]);
    return result;
}

/* The address may lie past the end of its buffer. */
INLINE void prefetch(const void *from, int64_t bytes) {
    __builtin_prefetch((const void *)((uintptr_t)from + bytes));
}

INLINE int32_t four_bytes(const void *from) {
    int32_t value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE words load_words(const void *from) {
    words values;
    memcpy(&values, from, sizeof values);
    return values;
}

INLINE ints lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (ints)load_words(numbers);
}

/* Lane i takes lane i ^ distance. */
INLINE floats swap_lanes(floats values, int distance) {
#ifdef __clang__
    floats result;
    UNROLL
    for (int lane = 0; lane < LANES; lane++)
        result[lane] = values[lane ^ distance];
    return result;
#else
    return __builtin_shuffle(values, lane_numbers() ^ distance);
#endif
}

INLINE float sum_lanes(floats values) {
    UNROLL
    for (int level = 0; level < __builtin_ctz(LANES); level++)
        values += swap_lanes(values, 1 << level);
    return values[0];
}

/* Within 2e-7 from -60 to 88. Smaller arguments give zero, which keeps slow subnormals out of
 * what follows, and NaN stays NaN. */
INLINE floats exponential(floats x) {
    const float shifter = 0x1.8p23f + 127; /* leaves the biased exponent in the low bits */
    x = choose(x > 88, splat(88), x);
    floats shifted = x * 1.44269504f + shifter, whole = shifted - shifter;
    floats rest = x - whole * 0.693359375f + whole * 2.12194440e-4f, series = splat(1.0f / 5040);
    static const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLL
    for (int i = 0; i < 7; i++)
        series = series * rest + terms[i];
    return choose(x < -60, splat(0), series * (floats)((words)shifted << 23));
}

INLINE floats hyperbolic_tangent(floats x) { return 1 - 2 / (exponential(2 * x) + 1); }

INLINE floats load(const void *from, int64_t index, int type) {
    const char *at = (const char *)from + index * width_of(type);
    if (type == FLOAT16)
        return widen_halves(at);
    return (floats)(type == FLOAT32 ? load_words(at) : widen_shorts(at) << 16);
}

INLINE void store(void *to, int64_t index, int type, floats values) {
    char *at = (char *)to + index * width_of(type);
    if (type == FLOAT32) {
        memcpy(at, &values, sizeof values);
    } else if (type == FLOAT16) {
        narrow_halves(at, values);
    } else {
        words bits = (words)values, nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        ints rounded = blend(values == values, (ints)nearest_even, (ints){0} + 0x7fc0);
        uint16_t shorts[LANES];
        for (int lane = 0; lane < LANES; lane++)
            shorts[lane] = rounded[lane];
        memcpy(at, shorts, sizeof shorts);
    }
}

/* The same for arrays that end at `length`: missing lanes read as zero and are not written. */
INLINE floats load_within(const void *from, int64_t index, int64_t length, int type) {
    if (__builtin_expect(index + LANES <= length, 1))
        return load(from, index, type);
    char padded[sizeof(floats)] = {0};
    memcpy(padded, (const char *)from + index * width_of(type), (length - index) * width_of(type));
    return load(padded, 0, type);
}

INLINE void store_within(void *to, int64_t index, int64_t length, int type, floats values) {
    if (__builtin_expect(index + LANES <= length, 1)) {
        store(to, index, type, values);
        return;
    }
    char padded[sizeof(floats)];
    store(padded, 0, type, values);
    memcpy((char *)to + index * width_of(type), padded, (length - index) * width_of(type));
}

TARGET static void convert(void *to, int to_type, const void *from, int from_type, int64_t length) {
    if (to_type == from_type) {
        memcpy(to, from, length * width_of(to_type));
        return;
    }
    for (int64_t at = 0; at < length; at += LANES)
        store_within(to, at, length, to_type, load_within(from, at, length, from_type));
}
