/* Attention over a low-bit cache. Recent positions are read in floats. For the others, queries and
 * weights are rounded to 8 bits and multiply the codes as they lie. */
#pragma once

#include "low_bit_rows.h"

typedef struct {
    Query query;
    int32_t low, high;            /* of all that it sees; `query` has those of the pass in hand */
    float from_mean, from_anchor; /* its products with the points that keys are measured from */
    float step, sum;              /* of `rounded` */
    float centres, anchored; /* what its sums still lack: of the codes' centre, and the anchor */
    int8_t rounded[MAX_WIDTH];
} MappedQuery;

INLINE words plane_of(int bits, const uint8_t *unit, int plane) {
    if (bits == 3 && plane >= 6) {
        words codes = {0};
        UNROLL
        for (int bit = 0; bit < 3; bit++) {
            Place place = place_of(bits, plane, bit);
            codes |= load_words(unit + place.word * TILE * 4) >> (place.shift - bit) & 0x01010101
                                                                                           << bit;
        }
        return codes;
    }
    Place place = place_of(bits, plane, 0);
    return load_words(unit + place.word * TILE * 4) >> place.shift & ((1 << bits) - 1) * 0x01010101;
}

/* Adds to each lane of a part of a unit its 32 codes times each query's 32 factors. */
INLINE void add_unit(int bits, int count, const uint8_t *unit, const int8_t *factors,
                     int64_t stride, ints totals[QUAD]) {
    ints sums[QUAD] = {0};
    UNROLL
    for (int plane = 0; plane < RUN / 4; plane++) {
        words codes = plane_of(bits, unit, plane);
        UNROLL
        for (int row = 0; row < count; row++)
            sums[row] = add_products(sums[row], codes,
                                     (ints){0} + four_bytes(factors + row * stride + 4 * plane));
    }
    UNROLL
    for (int row = 0; row < count; row++)
        totals[row] += total(sums[row]);
}

INLINE void shrink_sums(MappedQuery *query, float *sums, int64_t width, float shrink) {
    if (shrink == 1)
        return;
    query->centres *= shrink, query->anchored *= shrink;
    for (int64_t at = 0; at < width; at += LANES)
        store(sums, at, FLOAT32, load(sums, at, FLOAT32) * shrink);
}

/* Gives the step, and the rounded numbers' sum. */
INLINE float round_to_bytes(const float *x, int64_t count, int8_t *rounded, float *sum) {
    float step = largest_magnitude(x, count) / 127;
    floats sums = {0};
    for (int64_t at = 0; at < count; at += LANES) {
        floats whole = nearest_whole(load(x, at, FLOAT32) * (1 / step));
        typedef int8_t bytes __attribute__((vector_size(LANES)));
        bytes narrow = __builtin_convertvector(__builtin_convertvector(whole, ints), bytes);
        memcpy(rounded + at, &narrow, LANES);
        sums += whole;
    }
    *sum = sum_lanes(sums);
    return step;
}

/* Up to four queries against the run of positions from `start`. */
INLINE void attend_run_of(int bits, int count, const Attention *call, const uint8_t *run,
                          const uint8_t *next, int32_t start, MappedQuery *queries, float *sums) {
    const LowBit *cache = call->pages.low_bit;
    const Trailers *trailers = trailers_of(cache, run);
    const int64_t width = cache->width, unit_bytes = bits * TILE * 4, side = side_bytes(cache);
    const float centre = ((1 << bits) - 1) / 2.0f;
    float scores[QUAD][RUN], steps[QUAD];
    int8_t weights[QUAD][RUN];
    for (int at = 0; at < RUN; at += LANES) {
        ints totals[QUAD] = {0};
        for (int64_t column = 0; column < width; column += RUN) {
            int64_t unit = (at / TILE * (width / RUN) + column / RUN) * unit_bytes;
            add_unit(bits, count, run + unit + at % TILE * 4, queries->rounded + column,
                     sizeof *queries, totals);
            for (int line = 0; at % TILE == 0 && line < bits; line++)
                prefetch(next, unit + 64 * line);
        }
        floats scales = widen_halves(trailers->scales[KEYS] + at);
        UNROLL
        for (int row = 0; row < count; row++) {
            const MappedQuery *query = queries + row;
            floats product = (to_floats(totals[row]) - centre * query->sum) * query->step;
            floats base =
                choose((ints)scales < 0, splat(query->from_anchor), splat(query->from_mean));
            store(scores[row], at, FLOAT32, magnitude(scales) * product + base);
        }
    }
    for (int row = 0; row < count; row++) {
        MappedQuery *query = queries + row;
        float shrink = weigh(&query->query, call->scoring.soft_cap, scores[row], start, RUN), sum;
        shrink_sums(query, sums + row * width, width, shrink);
        floats anchored = {0};
        for (int at = 0; at < RUN; at += LANES) {
            floats weight = load(scores[row], at, FLOAT32),
                   scales = widen_halves(trailers->scales[VALUES] + at);
            anchored += choose((ints)scales < 0, weight, splat(0));
            /* The scale of a position that is not seen may be NaN. */
            store(scores[row], at, FLOAT32,
                  choose(weight > 0, weight * magnitude(scales), splat(0)));
        }
        steps[row] = round_to_bytes(scores[row], RUN, weights[row], &sum);
        query->centres += centre * sum * steps[row], query->anchored += sum_lanes(anchored);
    }
    prefetch(next, 2 * side), prefetch(next, 2 * side + 64);
    for (int64_t at = 0; at < width; at += LANES) {
        int64_t unit = side + at / TILE * unit_bytes;
        ints totals[QUAD] = {0};
        add_unit(bits, count, run + unit + at % TILE * 4, weights[0], RUN, totals);
        for (int line = 0; at % TILE == 0 && line < bits; line++)
            prefetch(next, unit + 64 * line);
        UNROLL
        for (int row = 0; row < count; row++)
            store(sums, row * width + at, FLOAT32,
                  load(sums, row * width + at, FLOAT32) + to_floats(totals[row]) * steps[row]);
    }
}

OUTLINE void attend_run(int count, const Attention *call, const uint8_t *run, const uint8_t *next,
                        int32_t start, MappedQuery *queries, float *sums) {
#define WITH(depth, rows)                                    \
    if (call->pages.low_bit->bits == depth && count == rows) \
        attend_run_of(depth, rows, call, run, next, start, queries, sums);
#define WITH_ANY_ROWS(bits) \
    WITH(bits, 1)           \
    WITH(bits, 2)           \
    WITH(bits, 3)           \
    WITH(bits, 4)
    WITH_ANY_ROWS(2)
    WITH_ANY_ROWS(3)
    WITH_ANY_ROWS(4)
#undef WITH_ANY_ROWS
#undef WITH
}

INLINE const uint8_t *run_of(const Attention *call, int64_t request, int64_t head,
                             int32_t position) {
    int32_t size = call->pages.block_size;
    int32_t block = call->batch.table[request * call->batch.table_width + position / size];
    return run_at(&call->pages, block, head, position % size);
}

/* The positions before the recent ones, or those that a query sees after its own. */
INLINE void attend_pages(const Attention *call, int64_t request, int64_t head, bool ahead,
                         MappedQuery *queries, int64_t rows, float *sums) {
    for (MappedQuery *each = queries; each < queries + rows; each++) {
        each->query.low = ahead ? each->query.position + 1 : each->low;
        each->query.high = ahead ? each->high : each->query.position + 1 - RECENT;
    }
    int32_t low = MAX(0, queries[0].query.low), high = queries[rows - 1].query.high;
    const uint8_t *next = low < high ? run_of(call, request, head, low) : NULL;
    for (int32_t start = low / RUN * RUN; next && start < high; start += RUN) {
        const uint8_t *run = next;
        next = start + RUN < high ? run_of(call, request, head, start + RUN) : run;
        for (int64_t row = 0; row < rows; row += QUAD)
            attend_run(MIN(QUAD, rows - row), call, run, next, start, queries + row,
                       sums + row * call->pages.low_bit->width);
    }
}

INLINE void attend_recent(const LowBitStep *step, const HeadMaps *maps, int64_t request,
                          int64_t head, MappedQuery *queries, int64_t rows, const float *mapped,
                          float *sums) {
    const Attention *call = step->items.call;
    const LowBit *cache = call->pages.low_bit;
    const int64_t width = cache->width;
    const int32_t *starts = call->batch.starts + request;
    int32_t context = call->batch.lengths[request] - (starts[1] - starts[0]);
    int32_t first = MAX(queries[0].low, queries[0].query.position + 1 - RECENT);
    int32_t count = MAX(0, queries[rows - 1].query.position + 1 - first);
    float recent[count + 1][2][width];
    for (int32_t position = first; position < first + count; position++) {
        const uint8_t *run = run_of(call, request, head, position), *copy;
        if (step->fresh && position >= context) {
            copy = step->fresh + ((starts[0] + position - context) * call->pages.heads + head) *
                                     copy_bytes(cache);
        } else {
            const Trailers *all = trailers_of(cache, run);
            int token = position % RUN;
            Trailer trailer = {{all->scales[KEYS][token], all->scales[VALUES][token]},
                               all->tickets[token]};
            copy = copy_for(cache, head, trailer.ticket);
            if (trailer.ticket % 2 == 0 || memcmp(copy + 2 * width + 8, &trailer, sizeof trailer))
                copy = NULL;
        }
        read_row(cache, maps, run, position % RUN, copy, recent[position - first][KEYS]);
    }
    for (int64_t row = 0; row < rows; row++, mapped += width, sums += width) {
        Query *query = &queries[row].query;
        query->high = query->position + 1, query->low = MAX(queries[row].low, query->high - RECENT);
        int32_t seen = query->high - query->low, skipped = query->low - first;
        float scores[RECENT] = {0};
        for (int i = 0; i < seen; i++)
            scores[i] = dot(mapped, recent[skipped + i][KEYS], width) + queries[row].from_mean;
        weigh(query, call->scoring.soft_cap, scores, query->low, RECENT);
        for (int64_t at = 0; at < width; at += 4 * LANES) {
            floats parts[4] = {0};
            for (int i = 0; i < seen; i++) {
                UNROLL
                for (int part = 0; part < 4; part++)
                    parts[part] +=
                        scores[i] * load(recent[skipped + i][VALUES], at + part * LANES, FLOAT32);
            }
            memcpy(sums + at, parts, sizeof parts);
        }
    }
}

INLINE void attend_low_bit_item(const LowBitStep *step, int64_t request, int64_t item) {
    const Attention *call = step->items.call;
    const Pages *pages = &call->pages;
    const int32_t *starts = call->batch.starts + request;
    int64_t group = step->items.group, size = pages->head_size, width = pages->low_bit->width;
    int64_t head = item % pages->heads, first = item / pages->heads * QUERY_ROWS;
    int64_t rows = MIN(QUERY_ROWS, (starts[1] - starts[0]) * group - first);
    int64_t padded = ceil_div(rows, QUAD) * QUAD;
    HeadMaps maps = maps_of(pages->low_bit, head);

    MappedQuery queries[rows];
    float plain[padded * width], mapped[padded * width], sums[padded * width];
    memset(plain, 0, sizeof plain), memset(sums, 0, sizeof sums);
    for (int64_t row = 0; row < rows; row++) {
        int64_t token = starts[0] + (first + row) / group,
                own_head = head * group + (first + row) % group;
        Query query = start_query(call, request, token, own_head);
        float *x = plain + row * width;
        convert(x, FLOAT32, element(&call->queries, token, own_head * size), call->queries.type,
                size);
        for (int64_t i = 0; i < size; i++)
            x[i] *= (float)call->scoring.scale;
        queries[row] = (MappedQuery){query, query.low, query.high, dot(x, maps.means, width)};
    }
    for (int64_t row = 0; row < padded; row += QUAD)
        map_vectors(&maps, QUERIES, QUAD, plain + row * width, mapped + row * width);
    for (int64_t row = 0; row < rows; row++) {
        MappedQuery *query = queries + row;
        query->from_anchor = query->from_mean + dot(mapped + row * width, maps.anchors, width);
        query->step = round_to_bytes(mapped + row * width, width, query->rounded, &query->sum);
    }

    attend_recent(step, &maps, request, head, queries, rows, mapped, sums);
    attend_pages(call, request, head, false, queries, rows, sums);
    bool sees_ahead = false;
    for (int64_t row = 0; row < rows; row++)
        sees_ahead |= queries[row].high > queries[row].query.position + 1;
    if (sees_ahead)
        attend_pages(call, request, head, true, queries, rows, sums);

    for (int64_t row = 0; row < rows; row++)
        for (int64_t i = 0; i < width; i++)
            sums[row * width + i] +=
                queries[row].anchored * maps.anchors[width + i] - queries[row].centres;
    for (int64_t row = 0; row < padded; row += QUAD)
        map_vectors(&maps, VALUES_BACK, QUAD, sums + row * width, plain + row * width);
    for (int64_t row = 0; row < rows; row++) {
        const Query *query = &queries[row].query;
        int64_t token = starts[0] + (first + row) / group,
                own_head = head * group + (first + row) % group;
        float share = query->total ? 1 / query->total : 0, *x = plain + row * width;
        const float *sinks = call->scoring.sinks.data;
        float of_mean =
            1 - (sinks ? share * exponential(splat(sinks[own_head] - query->peak))[0] : 0);
        for (int64_t i = 0; i < size; i++)
            x[i] = x[i] * share + maps.means[width + i] * of_mean;
        convert(element(&call->output, token, own_head * size), call->output.type, x, FLOAT32,
                size);
    }
}

TARGET static void attend_low_bit_items(void *context, int64_t first, int64_t stop) {
    const LowBitStep *step = context;
    for (int64_t item = first, request = 0; item < stop; item++) {
        while (item >= step->items.first_items[request + 1])
            request++;
        attend_low_bit_item(step, request, item - step->items.first_items[request]);
    }
}
