/* float32 tokens times a row-major 16-bit matrix: an output head at half the bytes, unrounded. */
#pragma once

#include "vector.h"

enum { DENSE_TOKENS = 3 }; /* with DENSE_ROWS, fills AVX2's 16 registers */

INLINE void dense_block(const Dense *call, int type, int64_t row, int64_t token, int tokens) {
    int64_t width = call->x.width, rows = MIN(DENSE_ROWS, call->weight.count - row);
    const char *weights[DENSE_ROWS], *x = element(&call->x, token, 0);
    UNROLL
    for (int i = 0; i < DENSE_ROWS; i++)
        weights[i] = element(&call->weight, row + MIN(i, rows - 1), 0);
    int64_t next_rows = DENSE_ROWS * call->weight.stride * 2;
    floats sums[DENSE_TOKENS][DENSE_ROWS] = {0};
    for (int64_t at = 0; at < width; at += LANES) {
        for (int byte = 0; byte < DENSE_ROWS * LANES * 2; byte += 64)
            prefetch(weights[0], next_rows + at * DENSE_ROWS * 2 + byte);
        floats inputs[DENSE_TOKENS];
        UNROLL
        for (int t = 0; t < tokens; t++)
            inputs[t] = load(x, t * call->x.stride + at, FLOAT32);
        UNROLL
        for (int i = 0; i < DENSE_ROWS; i++) {
            floats values = load(weights[i], at, type);
            UNROLL
            for (int t = 0; t < tokens; t++)
                sums[t][i] += values * inputs[t];
        }
    }
    UNROLL
    for (int t = 0; t < tokens; t++) {
        UNROLL
        for (int i = 0; i < DENSE_ROWS; i++)
            if (i < rows)
                ((float *)element(&call->y, token + t, row))[i] = sum_lanes(sums[t][i]);
    }
}

INLINE void dense_rows_of(const Dense *call, int type, int64_t first, int64_t stop) {
    const int64_t chunk = 8 * DENSE_TOKENS;
    for (int64_t start = 0; start < call->x.count; start += chunk) {
        int64_t end = MIN(start + chunk, call->x.count);
        for (int64_t row = first * DENSE_ROWS; row < stop * DENSE_ROWS; row += DENSE_ROWS) {
            int64_t token = start;
            for (; token + DENSE_TOKENS <= end; token += DENSE_TOKENS)
                dense_block(call, type, row, token, DENSE_TOKENS);
            if (end - token == 2)
                dense_block(call, type, row, token, 2);
            else if (end - token == 1)
                dense_block(call, type, row, token, 1);
        }
    }
}

TARGET static void dense_rows(void *context, int64_t first, int64_t stop) {
    const Dense *call = context;
    if (call->weight.type == FLOAT16)
        dense_rows_of(call, FLOAT16, first, stop);
    else
        dense_rows_of(call, BFLOAT16, first, stop);
}
