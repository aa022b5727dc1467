/* The Viterbi search for one stream's codes. kernels/search.py says what it minimises.
 *
 * A state is the last few codes, the newest in its top bits, and a window is one code more. The
 * states that differ only in their oldest code compete for the same successors. Each survivor
 * keeps its own `pending`: the targets to come, with its errors so far fed back into them. */
#pragma once

#include "vector.h"

typedef struct {
    const Search *search;
    int64_t states, families; /* a family is the states that compete */
    float *levels;            /* [new code][oldest code][family] */
    float *costs, *targets;   /* [oldest code][family] */
    float *pending, *spare;   /* [state][STREAM] */
    ints *best;               /* [state]: a cost, with the oldest code in its last bits */
    uint8_t *dropped;         /* [step][state]: the oldest code of its predecessor */
} Trellis;

INLINE ints smaller(ints a, ints b) {
    ints result;
    for (int lane = 0; lane < LANES; lane++)
        result[lane] = MIN(a[lane], b[lane]);
    return result;
}

INLINE int64_t competing_place(const Trellis *trellis, int64_t state, int bits) {
    return (state & ((1 << bits) - 1)) * trellis->families + (state >> bits);
}

/* Floats that are not negative compare as their bits do. */
INLINE void choose_survivors(const Trellis *trellis, float emphasis, int bits) {
    int64_t families = trellis->families;
    for (int64_t family = 0; family < families; family += LANES) {
        for (int first = 0; first < 1 << bits; first += 4) {
            ints best[4] = {(ints){0} + INT32_MAX, (ints){0} + INT32_MAX, (ints){0} + INT32_MAX,
                            (ints){0} + INT32_MAX};
            for (int oldest = 0; oldest < 1 << bits; oldest++) {
                int64_t at = oldest * families + family;
                floats cost = load(trellis->costs, at, FLOAT32);
                floats target = load(trellis->targets, at, FLOAT32) * emphasis;
                UNROLL
                for (int i = 0; i < 4; i++) {
                    floats level = load(trellis->levels, (first + i) * trellis->states + at, FLOAT32);
                    floats missed = SUBTRACT_PRODUCT(level, splat(emphasis), target);
                    ints sum = (ints)MULTIPLY_ADD(missed, missed, cost);
                    best[i] = smaller(best[i], (sum & -(1 << bits)) | oldest);
                }
            }
            UNROLL
            for (int i = 0; i < 4; i++)
                trellis->best[((first + i) * families + family) / LANES] = best[i];
        }
    }
}

INLINE void record_survivors(const Trellis *trellis, int step, int bits) {
    const int32_t *restrict best = (const int32_t *)trellis->best;
    uint8_t *restrict dropped = trellis->dropped + step * trellis->states;
    int32_t *restrict costs = (int32_t *)trellis->costs;
    int64_t families = trellis->families, states = trellis->states;
    for (int64_t state = 0; state < states; state++)
        dropped[state] = best[state] & ((1 << bits) - 1);
    for (int64_t family = 0; family < families; family++) {
        UNROLL
        for (int oldest = 0; oldest < 1 << bits; oldest++)
            costs[oldest * families + family] = best[(family << bits) + oldest];
    }
}

INLINE void feed_back(Trellis *trellis, int step, int bits) {
    const Search *search = trellis->search;
    const float *coupling = search->coupling + step * STREAM, *levels = search->levels;
    const float *restrict pending = trellis->pending;
    float *restrict spare = trellis->spare, *restrict targets = trellis->targets;
    const uint8_t *dropped = trellis->dropped + step * trellis->states;
    int64_t states = trellis->states, first = (step + 1) & -LANES;
    for (int64_t state = 0; state < states; state++) {
        int64_t window = state << bits | dropped[state];
        const float *before = pending + (window & (states - 1)) * STREAM;
        float missed = before[step] - levels[window];
        targets[competing_place(trellis, state, bits)] =
            before[step + 1] + missed * coupling[step + 1];
        for (int64_t at = first; at < STREAM; at += LANES)
            store(spare + state * STREAM, at, FLOAT32,
                  MULTIPLY_ADD(load(coupling, at, FLOAT32), splat(missed), load(before, at, FLOAT32)));
    }
    trellis->spare = trellis->pending, trellis->pending = spare;
}

INLINE void fill(float *to, int64_t count, float value) {
    for (int64_t at = 0; at < count; at += LANES)
        store(to, at, FLOAT32, splat(value));
}

INLINE int64_t predecessor(const Trellis *trellis, int step, int64_t state, int bits) {
    return (state << bits | trellis->dropped[step * trellis->states + state]) & (trellis->states - 1);
}

/* The state in which the stream should end and so begin: the best for the weights round there. */
INLINE int64_t seam_state(Trellis *trellis, const float *weights, int bits) {
    const int reach = STREAM / 2;
    fill(trellis->costs, trellis->states, 0);
    for (int step = 0; step < 2 * reach; step++) {
        int place = (step + STREAM - reach) % STREAM;
        fill(trellis->targets, trellis->states, weights[place]);
        choose_survivors(trellis, trellis->search->emphasis[place], bits);
        record_survivors(trellis, step, bits);
    }
    const int32_t *best = (const int32_t *)trellis->best;
    int64_t state = 0;
    for (int64_t other = 1; other < trellis->states; other++)
        state = best[other] < best[state] ? other : state;
    for (int step = 2 * reach - 1; step >= reach; step--)
        state = predecessor(trellis, step, state, bits);
    return state;
}

INLINE void search_stream(Trellis *trellis, const float *weights, uint8_t *codes, int bits) {
    int64_t state = seam_state(trellis, weights, bits);
    fill(trellis->costs, trellis->states, 1e30f);
    trellis->costs[competing_place(trellis, state, bits)] = 0;
    fill(trellis->targets, trellis->states, weights[0]);
    for (int64_t each = 0; each < trellis->states; each++)
        memcpy(trellis->pending + each * STREAM, weights, STREAM * sizeof(float));
    for (int step = 0; step < STREAM; step++) {
        choose_survivors(trellis, trellis->search->emphasis[step], bits);
        record_survivors(trellis, step, bits);
        if (step + 1 < STREAM)
            feed_back(trellis, step, bits);
    }
    for (int step = STREAM - 1; step >= 0; step--) {
        codes[step] = state / trellis->families;
        state = predecessor(trellis, step, state, bits);
    }
}

TARGET static void search_streams(void *context, int64_t first, int64_t stop) {
    Search *search = context;
    int64_t bits = search->bits, windows = search->level_count, states = windows >> bits;
    float *memory = aligned_alloc(64, (windows + (3 + 2 * STREAM) * states) * 4 + STREAM * states);
    if (!memory) {
        *search->out_of_memory = true;
        return;
    }
    float *costs = memory + windows, *pending = costs + 3 * states;
    Trellis trellis = {search, states, states >> bits, memory, costs, costs + states,
                       pending, pending + STREAM * states, (ints *)(costs + 2 * states),
                       (uint8_t *)(pending + 2 * STREAM * states)};
    for (int64_t window = 0; window < windows; window++)
        memory[(window & -states) + competing_place(&trellis, window & (states - 1), bits)] =
            search->levels[window];
    for (int64_t at = first * STREAM; at < stop * STREAM; at += STREAM) {
        switch (bits) {
        case 2: search_stream(&trellis, search->weights + at, search->codes + at, 2); break;
        case 3: search_stream(&trellis, search->weights + at, search->codes + at, 3); break;
        default: search_stream(&trellis, search->weights + at, search->codes + at, 4);
        }
    }
    free(memory);
}
