/* Attention with a running softmax, so that no score outlives its chunk of keys. */
#pragma once

#include "paged.h"
#include "vector.h"

enum { QUAD = 4 }; /* query rows that share each load from the cache */

TARGET static void write_tokens(void *context, int64_t first, int64_t stop) {
    const CacheWrite *call = context;
    const Pages *pages = &call->pages;
    int64_t size = pages->head_size, width = width_of(pages->type);
    for (int64_t token = first; token < stop; token++) {
        int64_t slot = call->slots.data[token], position = slot % pages->block_size;
        for (int64_t head = 0; slot >= 0 && head < pages->heads; head++) {
            char *page = page_of(pages, slot / pages->block_size, head), key[MAX_HEAD * 4];
            convert(page + position * size * width, pages->type,
                    element(&call->values, token, head * size), call->values.type, size);
            convert(key, pages->type, element(&call->keys, token, head * size), call->keys.type,
                    size);
            char *to =
                page +
                ((pages->block_size + position / TILE * TILE) * size + position % TILE) * width;
            for (int64_t i = 0; i < size; i++) {
                if (width == 4)
                    memcpy(to + i * TILE * 4, key + i * 4, 4);
                else
                    memcpy(to + i * TILE * 2, key + i * 2, 2);
            }
        }
    }
}

/* sums[row] += sum over i of factors[row][i] * (16 elements at matrix[i * stride]). Meanwhile it
 * prefetches as many elements from `ahead`. */
INLINE void add_columns_of(int type, const float *factors, int64_t factor_stride,
                           const char *matrix, int64_t stride, int64_t count, const char *ahead,
                           Sums sums[QUAD]) {
    for (int64_t i = 0; i < count; i++, matrix += stride * width_of(type)) {
        prefetch(ahead, i * TILE * width_of(type));
        UNROLL
        for (int part = 0; part < PER_TILE; part++) {
            floats values = load(matrix, part * LANES, type);
            UNROLL
            for (int row = 0; row < QUAD; row++)
                sums[row][part] += values * factors[row * factor_stride + i];
        }
    }
}

INLINE void add_columns(int type, const float *factors, int64_t factor_stride, const char *matrix,
                        int64_t stride, int64_t count, const char *ahead, Sums sums[QUAD]) {
    if (type == FLOAT32)
        add_columns_of(FLOAT32, factors, factor_stride, matrix, stride, count, ahead, sums);
    else if (type == FLOAT16)
        add_columns_of(FLOAT16, factors, factor_stride, matrix, stride, count, ahead, sums);
    else
        add_columns_of(BFLOAT16, factors, factor_stride, matrix, stride, count, ahead, sums);
}

typedef struct {
    int32_t position, low, high; /* it sees positions low to high - 1 */
    float slope, peak, total;
} Query;

/* Turns scores into weights, and returns what the sums so far must be multiplied by. */
INLINE float weigh(Query *query, float soft_cap, float *scores, int32_t start, int64_t count) {
    floats peaks = splat(query->peak), totals = {0};
    for (int64_t at = 0; at < count; at += LANES) {
        floats values = load(scores, at, FLOAT32);
        ints positions = lane_numbers() + (int32_t)(start + at);
        if (soft_cap)
            values = soft_cap * hyperbolic_tangent(values * (1 / soft_cap));
        if (query->slope)
            values -= query->slope * magnitude(to_floats(positions - query->position));
        ints seen = (positions >= query->low) & (positions < query->high);
        values = choose(seen, values, splat(-INFINITY));
        peaks = choose(values > peaks, values, peaks);
        store(scores, at, FLOAT32, values);
    }
    UNROLL
    for (int level = 0; level < __builtin_ctz(LANES); level++) {
        floats others = swap_lanes(peaks, 1 << level);
        peaks = choose(others > peaks, others, peaks);
    }
    for (int64_t at = 0; at < count; at += LANES) {
        floats weights = exponential(load(scores, at, FLOAT32) - peaks);
        totals += weights;
        store(scores, at, FLOAT32, weights);
    }
    float shrink = exponential(query->peak - peaks)[0];
    query->peak = peaks[0];
    query->total = query->total * shrink + sum_lanes(totals);
    return shrink;
}

typedef struct {
    const char *keys, *values;
} Chunk;

INLINE Chunk chunk_at(const Pages *pages, const int32_t *table, int64_t head, int64_t position) {
    int64_t bytes = pages->head_size * width_of(pages->type);
    const char *page = page_of(pages, table[position / pages->block_size], head);
    const char *values = page + position % pages->block_size * bytes;
    return (Chunk){values + pages->block_size * bytes, values};
}

/* Four queries against `count` positions from `start`. */
INLINE void attend_chunk(const Attention *call, Chunk chunk, const char *next_keys, int64_t start,
                         int64_t count, Query *queries, const float *inputs, float *outputs,
                         int64_t stride) {
    const Pages *pages = &call->pages;
    int64_t size = pages->head_size, width = width_of(pages->type);
    float scores[QUAD][KEY_CHUNK], shrink[QUAD];
    for (int64_t at = 0; at < count; at += TILE) {
        Sums sums[QUAD] = {0};
        int64_t offset = at * size * width;
        add_columns(pages->type, inputs, stride, chunk.keys + offset, TILE, size,
                    chunk.values + offset, sums);
        UNROLL
        for (int row = 0; row < QUAD; row++) {
            UNROLL
            for (int part = 0; part < PER_TILE; part++)
                store(scores[row], at + part * LANES, FLOAT32, sums[row][part]);
        }
    }
    for (int row = 0; row < QUAD; row++)
        shrink[row] = weigh(queries + row, call->scoring.soft_cap, scores[row], start, count);
    /* A ragged head reads on into the next value or the keys; those lanes are never written out. */
    for (int64_t at = 0; at < size; at += TILE) {
        Sums sums[QUAD] = {0};
        const char *ahead = (const char *)((uintptr_t)next_keys + at * count * width);
        add_columns(pages->type, scores[0], KEY_CHUNK, chunk.values + at * width, size, count,
                    ahead, sums);
        UNROLL
        for (int row = 0; row < QUAD; row++) {
            UNROLL
            for (int part = 0; part < PER_TILE; part++) {
                int64_t index = row * stride + at + part * LANES;
                floats before = load(outputs, index, FLOAT32);
                store(outputs, index, FLOAT32, before * shrink[row] + sums[row][part]);
            }
        }
    }
}

INLINE Query start_query(const Attention *call, int64_t request, int64_t token, int64_t head) {
    const Batch *batch = &call->batch;
    const Scoring *scoring = &call->scoring;
    int64_t length = batch->lengths[request],
            position = length - (batch->starts[request + 1] - token);
    bool causal = batch->causal_by_request ? batch->causal_by_request[request] : batch->causal;
    int64_t reach = scoring->window > 0 ? MIN(scoring->window, INT32_MAX) : INT32_MAX;
    int64_t end = MAX(position + (causal ? 1 : reach), batch->ends ? batch->ends[token] : 0);
    return (Query){
        .position = position,
        .low = MAX(0, position - reach + 1),
        .high = MIN(length, end),
        .slope = scoring->slopes.data ? scoring->slopes.data[head] : 0,
        .peak = scoring->sinks.data ? MAX(scoring->sinks.data[head], -__FLT_MAX__) : -__FLT_MAX__,
        .total = scoring->sinks.data != NULL,
    };
}

INLINE void attend_item(const AttentionItems *items, int64_t request, int64_t item) {
    const Attention *call = items->call;
    const Pages *pages = &call->pages;
    const int32_t *starts = call->batch.starts + request;
    const int32_t *table = call->batch.table + request * call->batch.table_width;
    int64_t group = items->group, size = pages->head_size, stride = ceil_div(size, TILE) * TILE;
    int64_t cached_head = item % pages->heads, first = item / pages->heads * QUERY_ROWS;
    int64_t rows = MIN(QUERY_ROWS, (starts[1] - starts[0]) * group - first);
    int64_t padded = ceil_div(rows, QUAD) * QUAD;

    Query queries[QUERY_ROWS];
    float inputs[padded * stride], outputs[padded * stride];
    memset(outputs, 0, sizeof outputs);
    for (int64_t row = 0; row < padded; row++) {
        int64_t pair = first + MIN(row, rows - 1);
        int64_t token = starts[0] + pair / group, head = cached_head * group + pair % group;
        queries[row] = start_query(call, request, token, head);
        const char *from = element(&call->queries, token, head * size);
        for (int64_t at = 0; at < size; at += LANES)
            store(inputs, row * stride + at, FLOAT32,
                  load_within(from, at, size, call->queries.type) * (float)call->scoring.scale);
    }

    int64_t high = queries[rows - 1].high;
    for (int64_t start = queries[0].low / TILE * TILE, stop; start < high; start = stop) {
        int64_t block = start / pages->block_size;
        stop = MIN(MIN(start + KEY_CHUNK, high), (block + 1) * pages->block_size);
        Chunk chunk = chunk_at(pages, table, cached_head, start);
        const char *next_keys =
            stop < high ? chunk_at(pages, table, cached_head, stop).keys : chunk.keys;
        for (int64_t row = 0; row < padded; row += QUAD) {
            int64_t seen = MIN(stop, queries[row + QUAD - 1].high);
            if (seen > start && queries[row].low < stop)
                attend_chunk(call, chunk, next_keys, start, seen - start, queries + row,
                             inputs + row * stride, outputs + row * stride, stride);
        }
    }

    for (int64_t row = 0; row < rows; row++) {
        int64_t pair = first + row, head = cached_head * group + pair % group;
        char *to = element(&call->output, starts[0] + pair / group, head * size);
        float share = queries[row].total ? 1 / queries[row].total : 0;
        for (int64_t at = 0; at < size; at += LANES)
            store_within(to, at, size, call->output.type,
                         load(outputs, row * stride + at, FLOAT32) * share);
    }
}

TARGET static void attend_items(void *context, int64_t first, int64_t stop) {
    const AttentionItems *items = context;
    for (int64_t item = first, request = 0; item < stop; item++) {
        while (item >= items->first_items[request + 1])
            request++;
        attend_item(items, request, item - items->first_items[request]);
    }
}
