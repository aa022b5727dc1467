/* EXL3's codes. A work item is 32 rows, two tiles, times one chunk of tokens.
 *
 * A group of 128 columns is uint16[2 * width lines][4 blocks][16 lanes][2]. A lane is an eighth of
 * a tile's stream: 32 windows, at the same bits in every lane, that belong to two rows. Its two
 * 16-bit halves hold the two tiles of a block. Every level is an integer of 16 bits too. */
#pragma once

#include "activations.h"
#include "exact.h"

enum { GROUP_BLOCKS = MIXED / BLOCK, LINE = GROUP_BLOCKS * TILE * 4 };
enum { AT_ONCE = 4, WIDE_TOKENS = 4 }; /* vectors that are decoded, and tokens that meet them */

typedef shorts Levels[GROUP_BLOCKS][PER_TILE]; /* of one window in each lane of a group */
typedef Levels Expanded[2][TILE];              /* each lane's first row, then its second */

/* Two float16 numbers, each (bits & 0x8fff) ^ 0x3b60, added. That is 11 bits times a signed power
 * of two, of which the upper byte decides all but the last eight. */
INLINE shorts sum_of_halves(shorts low, shorts high) {
    static const uint8_t powers[16] = {4, 4, 4, 4, 8, 8, 8, 8, 1, 1, 1, 1, 2, 2, 2, 2};
    static const uint8_t leading[16] = {7, 6, 5, 4, 7, 6, 5, 4, 7, 6, 5, 4, 7, 6, 5, 4};
    shorts upper = join_bytes(high, low >> 8), lower = join_bytes(high << 8, low) ^ 0x6060;
    words nibbles = (words)(upper & 0x0f0f);
    shorts factors = with_signs((shorts)look_up(repeat_table(powers), nibbles), upper);
    return (byte_products((shorts)look_up(repeat_table(leading), nibbles), factors) << 8) +
           byte_products(lower, factors);
}

/* Each stage takes several vectors, or the CPU would wait for the long chain of one. */
INLINE void hash_windows(shorts windows[AT_ONCE], int decoding) {
    const Hash hash = hash_of(decoding);
    const shorts ones = (shorts){0} + 0x0101, lower = (shorts){0} + (uint16_t)hash.multiplier;
    shorts low[AT_ONCE], high[AT_ONCE];
    UNROLL
    for (int i = 0; i < AT_ONCE; i++) {
        low[i] = windows[i] * lower + (uint16_t)hash.addend;
        high[i] = high_products(windows[i], lower) + windows[i] * (uint16_t)(hash.multiplier >> 16);
        if (hash.addend)
            high[i] += (uint16_t)(hash.addend >> 16) - (shorts)(low[i] < (uint16_t)hash.addend);
        FINISH(low[i]);
        FINISH(high[i]);
    }
    UNROLL
    for (int i = 0; i < AT_ONCE; i++)
        windows[i] = decoding == EXL3_MUL1
                         ? byte_products(low[i], ones) + byte_products(high[i], ones)
                         : sum_of_halves(low[i], high[i]);
}

typedef struct {
    int line, left, right; /* it ends in the line at this offset, and begins in the one before */
} Window;

typedef struct {
    const char *codes;
    int lines;
    Window windows[2][TILE];
    words wrapped[GROUP_BLOCKS * PER_TILE]; /* the line before the first */
} Streams;

INLINE void find_windows(const Layer *layer, Streams *streams) {
    streams->lines = half_bits(layer);
    for (int place = 0; place < 2 * TILE; place++) {
        int last = (place + 1) * streams->lines / 2 - 1;
        streams->windows[place / 4 % 2][place / 8 * 2 + place % 2 + (place & 2) * 4] =
            (Window){last / 16 * LINE, last % 16 + 1, 15 - last % 16};
    }
}

/* A lane's first windows begin in the lane before it, and a tile's first in its last. */
INLINE void open_group(const Matmul *matmul, int64_t pair, int64_t group, Streams *streams) {
    streams->codes = section(matmul->layer, matmul->layer->codes) +
                     (pair * matmul->groups + group) * streams->lines * LINE;
    const char *last = streams->codes + (streams->lines - 1) * LINE;
    UNROLL
    for (int at = 0; at < GROUP_BLOCKS * PER_TILE; at++, last += sizeof(words)) {
        ints wraps = ((lane_numbers() + at * LANES) & 7) == 0;
        streams->wrapped[at] =
            (words)blend(wraps, (ints)load_words(last + 28), (ints)load_words(last - 4));
    }
}

/* With `x`, adds the products of one of a tile's columns to `sums`. Otherwise stores its levels. */
INLINE void decode_column(const Streams *streams, int row, int column, int decoding,
                          const WideGroup *x, ints sums[PER_TILE], Levels levels) {
    Window window = streams->windows[row][column];
    const char *later = streams->codes + window.line;
    const char *earlier = window.line ? later - LINE : (const char *)streams->wrapped;
    const char *ahead = streams->codes + (row * TILE + column) * streams->lines * (LINE / 32);
    prefetch_block(ahead, 2);
    UNROLL
    for (int first = 0; first < GROUP_BLOCKS * PER_TILE; first += AT_ONCE) {
        shorts values[AT_ONCE];
        UNROLL
        for (int i = 0, at = first * sizeof(words); i < AT_ONCE; i++, at += sizeof(words)) {
            values[i] = shift_pairs((shorts)load_words(earlier + at), window.left,
                                    (shorts)load_words(later + at), window.right);
            FINISH(values[i]);
        }
        hash_windows(values, decoding);
        UNROLL
        for (int i = 0; i < AT_ONCE; i++) {
            int block = (first + i) / PER_TILE, part = (first + i) % PER_TILE;
            if (x)
                sums[part] =
                    add_short_products(sums[part], values[i], (ints){0} + x->pairs[column][block]);
            else
                levels[block][part] = values[i];
        }
    }
}

INLINE floats add_scaled(floats sums, ints products, const WideGroup *x) {
    return MULTIPLY_ADD(to_floats(products), splat(x->scale), sums + x->offset);
}

/* One token meets the levels while they are in registers. */
INLINE void decode_group(const Streams *streams, int decoding, const WideGroup *x,
                         Sums sums[2][CHUNK], Expanded levels) {
    _Pragma("GCC unroll 1")
    for (int row = 0; row < 2; row++) {
        ints products[PER_TILE] = {0};
        _Pragma("GCC unroll 1")
        for (int column = 0; column < TILE; column++)
            decode_column(streams, row, column, decoding, x, products,
                          x ? NULL : levels[row][column]);
        for (int part = 0; x && part < PER_TILE; part++)
            sums[row][0][part] = add_scaled(sums[row][0][part], products[part], x);
    }
}

INLINE void decode_any(const Streams *streams, int64_t decoding, const WideGroup *x,
                       Sums sums[2][CHUNK], Expanded levels) {
    if (decoding == EXL3_3INST)
        decode_group(streams, EXL3_3INST, x, sums, levels);
    else if (decoding == EXL3_MCG)
        decode_group(streams, EXL3_MCG, x, sums, levels);
    else
        decode_group(streams, EXL3_MUL1, x, sums, levels);
}

/* `tokens` is a constant, so that the products stay in registers. */
INLINE void add_levels(const Expanded levels, const WideGroup *x, int first, int tokens,
                       Sums sums[2][CHUNK]) {
    for (int part = 0; part < PER_TILE; part++) {
        ints products[WIDE_TOKENS][2] = {0};
        _Pragma("GCC unroll 1")
        for (int column = 0; column < TILE; column++) {
            UNROLL
            for (int at = 0; at < GROUP_BLOCKS * tokens; at++) {
                int block = at / tokens, token = at % tokens;
                ints pair = (ints){0} + x[first + token].pairs[column][block];
                for (int row = 0; row < 2; row++)
                    products[token][row] = add_short_products(
                        products[token][row], levels[row][column][block][part], pair);
            }
        }
        UNROLL
        for (int at = 0; at < 2 * tokens; at++) {
            floats *sum = &sums[at % 2][first + at / 2][part];
            *sum = add_scaled(*sum, products[at / 2][at % 2], x + first + at / 2);
        }
    }
}

INLINE void add_exactly(const Expanded levels, Hash hash, const float *x, int64_t tokens,
                        Sums sums[2][CHUNK]) {
    for (int block = 0; block < GROUP_BLOCKS; block++, x += tokens * BLOCK)
        for (int row = 0; row < 2; row++) {
            Sums weights[BLOCK];
            UNROLL
            for (int column = 0; column < BLOCK; column++)
                for (int part = 0; part < PER_TILE; part++) {
                    words both = (words)levels[row][column % TILE][block][part];
                    floats level = to_floats((ints)(column < TILE ? both << 16 : both) >> 16);
                    weights[column][part] = MULTIPLY_ADD(level, splat(hash.unit), splat(hash.zero));
                }
            add_expanded(weights, BLOCK, x, tokens, sums[row]);
        }
}

TARGET static void multiply_exl3(void *context, int64_t first, int64_t stop) {
    const Matmul *matmul = context;
    const Layer *layer = matmul->layer;
    Streams streams;
    find_windows(layer, &streams);
    for (int64_t item = first; item < stop; item++) {
        int64_t pair = item % matmul->tiles, start = item / matmul->tiles * matmul->chunk;
        int64_t tokens = MIN(matmul->chunk, matmul->tokens - start);
        int64_t bytes = GROUP_BLOCKS * segment_bytes(matmul);
        const void *x = matmul->activations + start * matmul->groups * bytes;
        Sums sums[2][CHUNK];
        for (int row = 0; row < 2; row++)
            memset(sums[row], 0, tokens * sizeof(Sums));
        for (int64_t group = 0; group < matmul->groups; group++, x += tokens * bytes) {
            open_group(matmul, pair, group, &streams);
            if (x && tokens == 1 && !matmul->exact) { /* `x`, so that it is not tested again */
                decode_any(&streams, layer->decoding, x, sums, NULL);
                continue;
            }
            Expanded levels;
            decode_any(&streams, layer->decoding, NULL, NULL, levels);
            if (matmul->exact) {
                add_exactly(levels, hash_of(layer->decoding), x, tokens, sums);
                continue;
            }
            int token = 0;
            for (; token + WIDE_TOKENS <= tokens; token += WIDE_TOKENS)
                add_levels(levels, x, token, WIDE_TOKENS, sums);
            for (; token < tokens; token++)
                add_levels(levels, x, token, 1, sums);
        }
        for (int64_t token = 0; token < tokens; token++)
            for (int row = 0; row < 2; row++)
                memcpy(matmul->unmixed + (start + token) * layer->rows + (2 * pair + row) * TILE,
                       sums[row][token], sizeof(Sums));
    }
}

/* The rows are in the lanes' order, which swaps two bits of their numbers. A Hadamard transform
 * commutes with that, so only the picks need to know. */
TARGET static void mix_outputs(void *context, int64_t first, int64_t stop) {
    const Matmul *matmul = context;
    const Layer *layer = matmul->layer;
    const uint32_t *picks = (const uint32_t *)section(layer, layer->levels);
    const char *scales = section(layer, layer->scales);
    for (int64_t token = first; token < stop; token++) {
        float *row = matmul->unmixed + token * layer->rows;
        butterfly_row(row, NULL, layer->rows, MIXED);
        char *y = element(&matmul->y, output_row(matmul, token), 0);
        for (int64_t at = 0, outputs = layer->outputs; at < outputs; at += LANES) {
            floats values = {0};
            for (int lane = 0; lane < MIN(LANES, outputs - at); lane++)
                values[lane] = picks[at + lane] < layer->rows ? row[picks[at + lane]] : 0;
            values *= load_within(scales, at, outputs, layer->scale_type) * 0.08838834764831845f;
            if (matmul->bias.count)
                values += load_within(matmul->bias.data, at, outputs, matmul->bias.type);
            store_within(y, at, outputs, matmul->y.type, values);
        }
    }
}
