/* The exact mode: each block becomes floats in the cache, and meets every token of the chunk. */
#pragma once

#include "decode.h"

INLINE floats widen_e4m3(words codes) {
    ints size = (ints)(codes & 0x7f);
    floats value = choose(size < 8, to_floats(size) * 0x1p-9f, (floats)((size << 20) + (120 << 23)));
    return (floats)((words)value | (codes & 0x80) << 24);
}

/* `width` columns from `first` on. */
INLINE void expand_block(const Matmul *matmul, const char *block, int first, int width,
                         Codebook codebook, const Terms *terms, Sums weights[BLOCK]) {
    const words tables[2] = {repeat_table(matmul->tables[0]), repeat_table(matmul->tables[1])};
    int bits = matmul->layer->bits;
    for (int part = 0; part < PER_TILE; part++, block += sizeof(words)) {
        words steps[STEPS];
        decode_any_width(block, bits, codebook, tables, steps);
        const words *own = steps + first / 4;
        floats zero = terms->zeros[part] + (float)matmul->center;
        floats scale = terms->scales[part], offset = terms->offsets[part];
        if (bits == 8 && matmul->layer->decoding == FP8) {
            UNROLL
            for (int column = 0; column < width; column++)
                weights[column][part] = widen_e4m3(own[column / 4] >> column % 4 * 8) * scale;
            continue;
        }
        UNROLL
        for (int step = 0; step < width / 4; step++) {
            UNROLL
            for (int byte = 0; byte < 4; byte++) {
                floats level = to_floats((ints)(own[step] >> 8 * byte & 0xff)) - zero;
                weights[4 * step + byte][part] = MULTIPLY_ADD(level, scale, offset);
            }
        }
    }
}

/* `tokens` is a constant, so that the partial sums stay in registers. */
INLINE void add_floats(const Sums *weights, int width, const float *x, int tokens, Sums *sums) {
    Sums partial[4] = {0};
    _Pragma("GCC unroll 4")
    for (int column = 0; column < width; column++) {
        UNROLL
        for (int token = 0; token < tokens; token++) {
            UNROLL
            for (int part = 0; part < PER_TILE; part++)
                partial[token][part] = MULTIPLY_ADD(
                    weights[column][part], splat(x[token * BLOCK + column]), partial[token][part]);
        }
    }
    UNROLL
    for (int token = 0; token < tokens; token++) {
        UNROLL
        for (int part = 0; part < PER_TILE; part++)
            sums[token][part] += partial[token][part];
    }
}

INLINE void add_expanded(const Sums *weights, int width, const float *x, int64_t tokens,
                         Sums *sums) {
    int64_t token = 0;
    for (; token + 4 <= tokens; token += 4)
        add_floats(weights, width, x + token * BLOCK, 4, sums + token);
    for (; token < tokens; token++)
        add_floats(weights, width, x + token * BLOCK, 1, sums + token);
}

/* `width` is that of a block, or of a group that is half of one. */
INLINE void add_tile(const Matmul *matmul, int64_t tile, const float *x, int64_t tokens,
                     Sums *sums, Codebook codebook, int width) {
    const Layer *layer = matmul->layer;
    int bits = layer->bits;
    for (int64_t group = 0; group < matmul->groups; group++) {
        Terms terms = load_terms(matmul, tile, group, bits, codebook);
        Sums weights[BLOCK];
        int64_t stop = stop_block(layer, group), first = group * width & (BLOCK - 1);
        for (int64_t block = first_block(layer, group); block < stop; block++) {
            prefetch_block(block_at(matmul, tile, block, bits), 4);
            expand_block(matmul, block_at(matmul, tile, block, bits), first, width,
                         codebook_at(codebook, block), &terms, weights);
            add_expanded(weights, width, x + first, tokens, sums);
            x += tokens * BLOCK;
        }
    }
}

OUTLINE void exact_tile(const Matmul *matmul, int64_t tile, const void *x, int64_t tokens,
                        Sums *sums) {
    add_tile(matmul, tile, x, tokens, sums, matmul->has_table, BLOCK);
}

OUTLINE void exact_halves_tile(const Matmul *matmul, int64_t tile, const void *x, int64_t tokens,
                               Sums *sums) {
    add_tile(matmul, tile, x, tokens, sums, matmul->has_table, HALF_BLOCK);
}

/* Apart, because its decoder among the others slows them by 3%. */
OUTLINE void exact_trellis_tile(const Matmul *matmul, int64_t tile, const void *x, int64_t tokens,
                                Sums *sums) {
    add_tile(matmul, tile, x, tokens, sums, STREAM_START, BLOCK);
}

/* Row `rows[i]` of the weight, as row i of a float32 y. */
TARGET static void look_up_rows(void *context, int64_t first, int64_t stop) {
    const Matmul *matmul = context;
    const Layer *layer = matmul->layer;
    for (int64_t token = first; token < stop; token++) {
        int64_t tile = matmul->rows[token] / TILE, lane = matmul->rows[token] % TILE, column = 0;
        float *y = (float *)element(&matmul->y, token, 0);
        for (int64_t group = 0; group < matmul->groups; group++) {
            Terms terms = load_terms(matmul, tile, group, layer->bits, matmul->has_table);
            int64_t end = MIN((group + 1) * layer->scale_span, layer->columns);
            while (column < end) {
                Sums weights[BLOCK];
                expand_block(matmul, block_at(matmul, tile, column / BLOCK, layer->bits), 0, BLOCK,
                             matmul->has_table, &terms, weights);
                do
                    y[column] = weights[column % BLOCK][lane / LANES][lane % LANES];
                while (++column < end && column % BLOCK);
            }
        }
    }
}
