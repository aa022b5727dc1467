/* What every native file shares. Each entry point takes one struct of 64-bit fields, checks it
 * before reading any data, and returns NULL or what is wrong. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))
#define REQUIRE(condition, message) \
    do {                            \
        if (!(condition))           \
            return message;         \
    } while (0)
#define TRY(call)                 \
    do {                          \
        Error error_ = (call);    \
        REQUIRE(!error_, error_); \
    } while (0)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef const char *Error;

enum { FLOAT32, FLOAT16, BFLOAT16 };

static inline bool is_float_type(int64_t type) { return type >= FLOAT32 && type <= BFLOAT16; }
static inline int64_t width_of(int64_t type) { return type == FLOAT32 ? 4 : 2; }
static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

/* Small enough that the product of two sizes and a width cannot overflow. */
static inline bool is_size(int64_t value) { return value > 0 && value <= 1 << 28; }

typedef struct {
    char *data;
    int64_t type, count, width, stride; /* the stride is in elements */
} Rows;

typedef struct {
    const float *data;
    int64_t length;
} Vector;

static inline bool has_shape(const Rows *rows, int64_t count, int64_t width) {
    return is_float_type(rows->type) && rows->count == count && rows->width == width &&
           is_size(width) && (!count || (is_size(count) && rows->data));
}

static inline char *element(const Rows *rows, int64_t row, int64_t column) {
    return rows->data + (row * rows->stride + column) * width_of(rows->type);
}

static inline bool is_optional(Vector vector, int64_t length) {
    return !vector.data || vector.length == length;
}

/* Calls work(context, first, stop) on ranges that cover 0 to count, on torch's threads.
 * `cost` estimates one item in nanoseconds, so that small jobs stay on the calling thread. */
typedef void Work(void *context, int64_t first, int64_t stop);
void parallel_for(Work *work, void *context, int64_t count, int64_t cost);
/* So many threads work for the calling one from now on; with 0, as many as torch uses. */
void use_team_of(int threads);
