/* The activation pass: widen, gather, rotate and round each token while it is in the cache. */
#pragma once

#include "vector.h"

enum { PER_BLOCK = BLOCK / LANES, MARGIN = BLOCK };
/* Times a token's typical scale. About one real segment in 25 is above it, with half the error. */
enum { OUTLIER = 3 };
static const float SHIFTER = 0x1.8p23f; /* adding it leaves the nearest integer in the low bits */

INLINE void gather_row(const Layer *layer, const float *from, float *to) {
    const uint32_t *gather = (const uint32_t *)section(layer, layer->gather);
    uint32_t inputs = layer->inputs;
    for (int64_t column = 0; column < layer->columns; column++)
        to[column] = gather[column] < inputs ? from[gather[column]] : 0;
}

/* A Walsh-Hadamard transform of each `size` values, after multiplying by any `factors`. */
INLINE void butterfly_row(float *row, const char *factors, int64_t columns, int64_t size) {
    for (int64_t at = 0; at < columns; at += LANES) {
        floats values = load(row, at, FLOAT32) * (factors ? load(factors, at, FLOAT32) : splat(1));
        UNROLL
        for (int level = 0; level < __builtin_ctz(LANES); level++) {
            words sign = (words)lane_numbers() >> level << 31;
            values = swap_lanes(values, 1 << level) + (floats)((words)values ^ sign);
        }
        store(row, at, FLOAT32, values);
    }
    for (int64_t distance = LANES; distance < size; distance *= 2)
        for (int64_t at = 0; at < columns; at = (at + LANES + distance) & ~distance) {
            floats low = load(row, at, FLOAT32), high = load(row, at + distance, FLOAT32);
            store(row, at, FLOAT32, low + high);
            store(row, at + distance, FLOAT32, low - high);
        }
}

/* Blocks of up to four inputs make a banded matrix, which needs no indices. */
INLINE void band_row(const Layer *layer, const float *from, float *to) {
    const float *bands = (const float *)section(layer, layer->factors);
    int64_t columns = layer->columns;
    for (int64_t at = 0; at < columns; at += LANES) {
        floats sum = {0};
        UNROLL
        for (int band = 0; band < BANDS; band++)
            sum += load(from, at + band - BANDS / 2, FLOAT32) *
                   load_within(bands + band * columns, at, columns, FLOAT32);
        store(to, at, FLOAT32, sum);
    }
}

/* Leaves the result in `row` or `spare`, with zeros up to the end of the last block. */
INLINE float *transform_row(const Matmul *matmul, const char *x, float *row, float *spare) {
    const Layer *layer = matmul->layer;
    float *widened = layer->has_gather ? spare : row;
    convert(widened, FLOAT32, x, matmul->x.type, layer->inputs);
    if (layer->has_gather)
        gather_row(layer, widened, row);
    memset(row + layer->columns, 0, MARGIN * sizeof(float));
    if (layer->rotation == BUTTERFLY)
        butterfly_row(row, section(layer, layer->factors), layer->columns, layer->group_size);
    if (layer->rotation != SMALL_BLOCKS)
        return row;
    memset(spare + layer->columns, 0, MARGIN * sizeof(float));
    band_row(layer, row, spare);
    return spare;
}

/* Lanes 0 and 2 get the sums over the columns that share a 16-bit half of a dot product. */
INLINE floats sum_halves(floats values) {
    UNROLL
    for (int level = 0; level < __builtin_ctz(LANES); level++)
        if (level != 1)
            values += swap_lanes(values, 1 << level);
    return values;
}

INLINE float highest(ints magnitudes) {
    UNROLL
    for (int level = 0; level < __builtin_ctz(LANES); level++)
        magnitudes = larger(magnitudes, (ints)swap_lanes((floats)magnitudes, 1 << level));
    return ((floats)magnitudes)[0];
}

/* Returns the sum of the rounded activations. */
INLINE float round_segment(const floats values[PER_BLOCK], int center, Segment *segment) {
    ints peaks = {0}; /* as integers, so that NaN is the largest */
    floats totals = {0};
    UNROLL
    for (int i = 0; i < PER_BLOCK; i++) {
        peaks = larger(peaks, (ints)magnitude(values[i]));
        totals += magnitude(values[i]);
    }
    float peak = highest(peaks), scale = peak * (1.0f / 127);
    if (SUMS_ARE_16_BIT && center) {
        /* Centered levels are wide, so cap the scale where a 16-bit sum could overflow. Rounding
         * adds at most 8 to the 16 magnitudes in it. */
        totals = sum_halves(totals);
        float least = MAX(totals[0], totals[2]) * center / (INT16_MAX - 9 * center);
        scale = MAX(scale, least);
    }
    if (!(peak <= __FLT_MAX__))
        scale = NAN; /* reaches every output, whatever the codes are */

    float inverse = scale >= __FLT_MIN__ ? 1 / scale : 0;
    int32_t rounded[BLOCK];
    floats sums = {0};
    UNROLL
    for (int i = 0; i < PER_BLOCK; i++) {
        floats shifted = values[i] * inverse + SHIFTER;
        memcpy(rounded + i * LANES, &shifted, sizeof shifted);
        sums += shifted - SHIFTER;
    }
    for (int i = 0; i < BLOCK; i++)
        segment->values[i] = rounded[i];
    sums = sum_halves(sums);
    segment->scale = scale;
    if (center) {
        bool finite = scale == scale;
        int32_t low = finite ? -center * sums[0] : 0, high = finite ? -center * sums[2] : 0;
        segment->start =
            SUMS_ARE_16_BIT ? (int32_t)((uint32_t)high << 16 | (uint16_t)low) : low + high;
    }
    return (sums[0] + sums[2]) * scale;
}

INLINE void load_segment(const Layer *layer, const float *row, int64_t group, int64_t block,
                         floats values[PER_BLOCK]) {
    int64_t size = layer->scale_span;
    UNROLL
    for (int i = 0; i < PER_BLOCK; i++) {
        int64_t at = block * BLOCK + i * LANES;
        values[i] = load(row, at, FLOAT32);
        if (size % BLOCK) {
            words within = (words)(lane_numbers() + (int32_t)(at - group * size));
            values[i] = (floats)((ints)values[i] & (ints)(within < (uint32_t)size));
        }
    }
}

/* Returns the geometric mean of the scales that are not zero: a float's bits are its logarithm. */
INLINE float write_segments(const Matmul *matmul, const float *row, char *to, int64_t stride) {
    int64_t logarithms = 0, count = 0;
    for (int64_t group = 0; group < matmul->groups; group++) {
        float sum = 0;
        int64_t block = first_block(matmul->layer, group),
                stop = stop_block(matmul->layer, group);
        for (; block < stop; block++, to += stride) {
            floats values[PER_BLOCK];
            load_segment(matmul->layer, row, group, block, values);
            if (matmul->exact) {
                UNROLL
                for (int i = 0; i < PER_BLOCK; i++)
                    store(to, i * LANES, FLOAT32, values[i]);
                continue;
            }
            Segment *segment = (Segment *)to;
            segment->group_sum = sum += round_segment(values, matmul->center, segment);
            logarithms += four_bytes(&segment->scale);
            count += segment->scale != 0;
        }
    }
    return ((floats)((ints){0} + (int32_t)(logarithms / MAX(count, 1))))[0];
}

/* Refines the segments whose scale is above `limit`, and counts them. */
INLINE int32_t write_refinements(const Matmul *matmul, const float *row, const char *from,
                                 int64_t stride, float limit, Refinement *to) {
    int32_t count = 0;
    for (int64_t group = 0; group < matmul->groups; group++) {
        int64_t block = first_block(matmul->layer, group),
                stop = stop_block(matmul->layer, group);
        for (; block < stop; block++, from += stride) {
            const Segment *segment = (const Segment *)from;
            if (!(segment->scale > limit))
                continue;
            floats values[PER_BLOCK];
            load_segment(matmul->layer, row, group, block, values);
            UNROLL
            for (int i = 0; i < PER_BLOCK; i++) {
                ints rounded = (ints)(widen_bytes(segment->values + i * LANES) << 24) >> 24;
                values[i] -= to_floats(rounded) * segment->scale;
            }
            Refinement *next = to + count++;
            next->remainder.group_sum = round_segment(values, matmul->center, &next->remainder);
            next->group = group;
            next->block = block;
        }
    }
    return count;
}

/* As finely as 16 bits allow, and as a sum of products in 32 bits does. */
INLINE void round_group(const float *row, Hash hash, WideGroup *to) {
    ints peaks = {0};
    floats totals = {0}, sums = {0};
    for (int at = 0; at < MIXED; at += LANES) {
        floats sizes = magnitude(load(row, at, FLOAT32));
        peaks = larger(peaks, (ints)sizes);
        totals += sizes * (hash.largest_level / (0.99f * INT32_MAX));
    }
    float peak = highest(peaks), scale = MAX(peak * (1.0f / INT16_MAX), sum_lanes(totals));
    if (!(peak <= __FLT_MAX__))
        scale = NAN;
    float inverse = scale >= __FLT_MIN__ ? 1 / scale : 0;
    for (int block = 0; block < MIXED / BLOCK; block++)
        for (int at = 0; at < TILE; at += LANES) {
            floats low = load(row, block * BLOCK + at, FLOAT32) * inverse + SHIFTER;
            floats high = load(row, block * BLOCK + TILE + at, FLOAT32) * inverse + SHIFTER;
            words pairs = (words)high << 16 | ((words)low & 0xffff);
            sums += (low - SHIFTER) + (high - SHIFTER);
            for (int lane = 0; lane < LANES; lane++)
                to->pairs[at + lane][block] = pairs[lane];
        }
    to->scale = scale * hash.unit;
    to->offset = scale * hash.zero * sum_lanes(sums);
}

TARGET static void prepare_tokens(void *context, int64_t first, int64_t stop) {
    Matmul *matmul = context;
    const Layer *layer = matmul->layer;
    int64_t length = ceil_div(MAX(layer->inputs, layer->columns), BLOCK) * BLOCK + 2 * MARGIN;
    float *scratch = malloc(2 * length * sizeof(float));
    if (!scratch) {
        matmul->out_of_memory = true;
        return;
    }
    memset(scratch, 0, MARGIN * sizeof(float));
    for (int64_t token = first; token < stop; token++) {
        const char *x = element(&matmul->x, output_row(matmul, token) / matmul->fan_out, 0);
        const float *row = transform_row(matmul, x, scratch + MARGIN, scratch + length);
        int64_t start = token - token % matmul->chunk, bytes = segment_bytes(matmul);
        int64_t tokens = MIN(matmul->chunk, matmul->tokens - start), stride = tokens * bytes;
        if (is_exl3(layer) && !matmul->exact) {
            WideGroup *chunk = (WideGroup *)matmul->activations + start * matmul->groups;
            for (int64_t group = 0; group < matmul->groups; group++)
                round_group(row + group * MIXED, hash_of(layer->decoding),
                            chunk + group * tokens + token - start);
            continue;
        }
        char *to = matmul->activations + (start * matmul->segments + token - start) * bytes;
        float limit = OUTLIER * write_segments(matmul, row, to, stride);
        Refinement *refinements = matmul->refinements + token * matmul->segments;
        if (!matmul->exact)
            matmul->refinement_counts[token] =
                write_refinements(matmul, row, to, stride, limit, refinements);
    }
    free(scratch);
}
