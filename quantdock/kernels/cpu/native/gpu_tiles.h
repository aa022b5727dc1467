/* The loops of gpu_experts.c. Sixteen words hold 64 columns of rows r and r + 8: word 4q + s has
 * the columns 16s + 2q + {0, 8, 1, 9} in its bytes, with row r in their low nibbles. */
#pragma once

#include "gpu_experts.h"
#include "vector.h"

enum { FP4_ZERO = 12, MOST_GROUPS = GPU_COLUMNS / 16, AHEAD_BYTES = 2 * GPU_CODE_BYTES };

TARGET static void round_half(HalfInputs *to, const float values[HALF_COLUMNS]) {
    for (int word = 0; word < HALF_WORDS; word++) {
        const float *own = values + word % 4 * 16 + word / 4 * 2;
        float bound = fabsf(own[0]) + fabsf(own[1]) + fabsf(own[8]) + fabsf(own[9]) + 1e-30f;
        float gain = 32000 / bound;
        for (int odd = 0; odd < 2; odd++) {
            to->near[2 * word + odd] = lrintf(own[odd] * gain);
            to->far[2 * word + odd] = lrintf(own[8 + odd] * gain);
        }
        to->steps[word] = bound / 32000;
    }
}

TARGET static void round_expert_inputs(void *context, int64_t first, int64_t stop) {
    const GpuJob *job = context;
    int64_t halves = gpu_halves(&job->layer->first);
    for (int64_t item = first; item < stop; item++) {
        float values[HALF_COLUMNS] = {0};
        int64_t column = item % halves * HALF_COLUMNS, left = job->x.width - column;
        if (left > 0)
            convert(values, FLOAT32, element(&job->x, item / halves, column), job->x.type,
                    MIN(left, HALF_COLUMNS));
        round_half(job->inputs + item, values);
    }
}

/* A tile's scales and pairs of zero points, in their stored order. See also byte_scales.py. */
INLINE const uint8_t *read_gpu_groups(const GpuProduct *product, const uint8_t *from, int count,
                                      bool is_fp4, float *scales, int32_t *zeros) {
    bool is_mx = product->decoding == MXFP4;
    for (int group = 0; group < count; group++) {
        for (int at = 0; at < GPU_ROWS; at += LANES) {
            floats values = is_fp4 ? (floats)(widen_bytes(from + at) << (is_mx ? 23 : 20)) *
                                         (is_mx ? 0x1p-126f : 0x1p98f)
                                   : load(from, at, product->scale_type);
            store(scales, group * GPU_ROWS + at, FLOAT32, values);
        }
        from += GPU_ROWS * (is_fp4 ? 1 : width_of(product->scale_type));
        for (int at = 0; !is_fp4 && at < GPU_ROWS; at += LANES) {
            words pairs = (product->has_zeros ? widen_bytes(from + at) : (words){0} + 8) * 0x10001;
            memcpy(zeros + group * GPU_ROWS + at, &pairs, sizeof pairs);
        }
        from += GPU_ROWS * product->has_zeros;
    }
    return from;
}

/* In each lane, the entry of its word's group. */
INLINE ints of_own_group(const void *entries, int stride, int in_half) {
    ints result = (ints){0} + four_bytes(entries), own = lane_numbers() % 4 * in_half / 4;
    UNROLL
    for (int group = 1; group < in_half; group++)
        result = blend(own == group, (ints){0} + four_bytes((char *)entries + 4 * group * stride),
                       result);
    return result;
}

INLINE void add_gpu_tiles(const GpuProduct *product, const uint8_t *codes, const uint8_t *groups,
                          const HalfInputs *x, int count, bool is_fp4, floats sums[GPU_ROWS]) {
    /* Twice the values of E2M1, plus FP4_ZERO. */
    static const uint8_t levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    const int in_half = MAX(count / 2, 1), stride = is_fp4 ? 2 : GPU_ROWS;
    const int row_stride = is_fp4 ? 2 * count : 2;
    float scales[MOST_GROUPS * GPU_ROWS];
    int32_t zeros[MOST_GROUPS * GPU_ROWS];
    for (int64_t half = 0; half < gpu_halves(product); half++, x++) {
        if (half % 2 == 0)
            groups = read_gpu_groups(product, groups, count, is_fp4, scales, zeros);
        prefetch(groups, 256);
        UNROLL
        for (int row = 0; row < GPU_ROWS / 2; row++, codes += 4 * HALF_WORDS) {
            prefetch(codes, AHEAD_BYTES);
            UNROLL
            for (int part = 0; part < 2 * PER_TILE; part++) {
                int upper = part / PER_TILE, word = part % PER_TILE * LANES;
                int entry = half % 2 * (count / 2) * stride + row * row_stride + upper;
                words bytes = load_words(codes + 4 * word) >> 4 * upper & 0x0f0f0f0f;
                shorts both = (shorts)(is_fp4 ? look_up(repeat_table(levels), bytes) : bytes);
                shorts zero = is_fp4 ? (shorts){0} + FP4_ZERO
                                     : (shorts)of_own_group(zeros + entry, stride, in_half);
                ints sum = add_short_products((ints){0}, (both & 0xff) - zero,
                                              (ints)load_words(x->near + 2 * word));
                sum = add_short_products(sum, (both >> 8) - zero,
                                         (ints)load_words(x->far + 2 * word));
                floats scale = (floats)of_own_group(scales + entry, stride, in_half);
                floats step = (floats)load_words(x->steps + word);
                sums[row + 8 * upper] += to_floats(sum) * step * scale;
            }
        }
    }
}

/* One token's outputs of one row of tiles. */
OUTLINE void multiply_gpu_tiles(const GpuLayer *layer, const GpuProduct *product, int64_t expert,
                                int64_t tile, const HalfInputs *x, float y[GPU_ROWS]) {
    bool is_fp4 = product->decoding != AFFINE;
    int count = GPU_COLUMNS / product->group;
    int64_t before = tile * gpu_halves(product) / 2;
    int64_t each = GPU_ROWS * (is_fp4 ? 1 : width_of(product->scale_type) + product->has_zeros);
    const uint8_t *record = layer->records + expert * layer->record_bytes;
    const uint8_t *codes = record + product->codes_at + before * GPU_CODE_BYTES;
    const uint8_t *groups = record + product->groups_at + before * count * each;
    floats sums[GPU_ROWS] = {0};
#define CASE(COUNT, IS_FP4)                 \
    if (count == COUNT && is_fp4 == IS_FP4) \
    add_gpu_tiles(product, codes, groups, x, COUNT, IS_FP4, sums)
    CASE(1, false);
    CASE(2, false);
    CASE(4, false);
    CASE(4, true);
    CASE(8, true);
#undef CASE
    int64_t first = (expert * gpu_tile_rows(product) + tile) * GPU_ROWS;
    for (int row = 0; row < GPU_ROWS; row++)
        y[row] = sum_lanes(sums[row]) / (is_fp4 ? 2 * product->divisors.data[first + row] : 1) +
                 (product->bias.data ? product->bias.data[first + row] : 0);
}

/* As kernels/activation.py. Without a gate, `up` is absent. */
INLINE float activated(const GpuLayer *layer, float x, const float *up) {
    float limit = layer->limit;
    x = x > limit ? limit : x;
    float logit = layer->activation == EXPERT_SILU ? (float)layer->alpha * x
                                                   : 1.5957691216f * x * (1 + 0.044715f * x * x);
    x = layer->activation == EXPERT_RELU2 ? (x < 0 ? 0 : x * x) : x / (1 + expf(-logit));
    if (!up)
        return x;
    return x * ((*up > limit ? limit : *up < -limit ? -limit : *up) + (float)layer->beta);
}

/* An item is half a tile's width of one expert's hidden values. */
TARGET static void first_gpu_products(void *context, int64_t first, int64_t stop) {
    const GpuJob *job = context;
    const GpuLayer *layer = job->layer;
    int64_t halves = gpu_halves(&layer->second), inner = layer->second.inputs;
    bool is_gated = layer->first.outputs > inner;
    int step = GPU_ROWS >> is_gated;
    for (int64_t item = first; item < stop; item++) {
        int64_t run = item / halves, start = item % halves * HALF_COLUMNS;
        for (int64_t i = job->runs[run]; i < job->runs[run + 1]; i++) {
            const Choice *choice = job->choices + i;
            const HalfInputs *x = job->inputs + choice->token * gpu_halves(&layer->first);
            float values[HALF_COLUMNS] = {0}, y[GPU_ROWS];
            for (int at = 0; at < HALF_COLUMNS && start + at < inner; at += step) {
                multiply_gpu_tiles(layer, &layer->first, choice->expert, (start + at) / step, x, y);
                for (int row = 0; row < step && start + at + row < inner; row++)
                    values[at + row] = activated(layer, y[row], is_gated ? y + 8 + row : NULL);
            }
            round_half(job->hidden + i * halves + item % halves, values);
        }
    }
}

/* An item is a tile's height of every token's outputs, so each sum has one order. */
TARGET static void second_gpu_products(void *context, int64_t first, int64_t stop) {
    const GpuJob *job = context;
    const GpuProduct *product = &job->layer->second;
    int64_t width = product->outputs, columns = MIN(stop * GPU_ROWS, width) - first * GPU_ROWS;
    for (int64_t token = 0; token < job->x.count; token++)
        memset(job->result + token * width + first * GPU_ROWS, 0, columns * sizeof(float));
    for (int64_t i = 0; i < job->runs[job->run_count]; i++) {
        const Choice *choice = job->choices + i;
        const HalfInputs *x = job->hidden + i * gpu_halves(product);
        for (int64_t tile = first; tile < stop; tile++) {
            float y[GPU_ROWS], *result = job->result + choice->token * width + tile * GPU_ROWS;
            multiply_gpu_tiles(job->layer, product, choice->expert, tile, x, y);
            for (int row = 0; row < MIN(GPU_ROWS, width - tile * GPU_ROWS); row++)
                result[row] += choice->weight * y[row];
        }
    }
}
