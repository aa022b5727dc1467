/* The exact mode: each block becomes floats in the cache, and meets every token of the chunk. */
#pragma once

#include "decode.h"

INLINE floats widen_e4m3(words codes) {
    ints size = (ints)(codes & 0x7f);
    floats value = choose(size < 8, to_floats(size) * 0x1p-9f, (floats)((size << 20) + (120 << 23)));
    return (floats)((words)value | (codes & 0x80) << 24);
}

INLINE void expand_block(const Matmul *matmul, const char *block, Codebook codebook,
                         const floats *scales, const floats *zeros, Sums weights[BLOCK]) {
    const words tables[2] = {repeat_table(matmul->tables[0]), repeat_table(matmul->tables[1])};
    int bits = matmul->layer->bits;
    for (int part = 0; part < PER_TILE; part++, block += sizeof(words)) {
        words steps[STEPS], high[STEPS];
        if (bits == 2)
            decode(block, 2, codebook, tables, steps);
        else if (bits == 3)
            decode(block, 3, codebook, tables, steps);
        else
            decode(block, 4, codebook, tables, steps);
        if (bits == 8) {
            decode(block + 4 * TILE * 4, 4, false, tables, high);
            UNROLL
            for (int step = 0; step < STEPS; step++)
                steps[step] |= high[step] << 4;
        }
        floats zero = zeros[part] + (float)matmul->center, scale = scales[part];
        if (bits == 8 && matmul->layer->decoding == FP8) {
            UNROLL
            for (int column = 0; column < BLOCK; column++)
                weights[column][part] = widen_e4m3(steps[column / 4] >> column % 4 * 8) * scale;
            continue;
        }
        UNROLL
        for (int step = 0; step < STEPS; step++) {
            UNROLL
            for (int byte = 0; byte < 4; byte++)
                weights[4 * step + byte][part] =
                    (to_floats((ints)(steps[step] >> 8 * byte & 0xff)) - zero) * scale;
        }
    }
}

/* `tokens` is a constant, so that the partial sums stay in registers. */
INLINE void add_floats(const Sums weights[BLOCK], const float *x, int tokens, Sums *sums) {
    Sums partial[4] = {0};
    _Pragma("GCC unroll 4")
    for (int column = 0; column < BLOCK; column++) {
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

INLINE void add_expanded(const Sums weights[BLOCK], const float *x, int64_t tokens, Sums *sums) {
    int64_t token = 0;
    for (; token + 4 <= tokens; token += 4)
        add_floats(weights, x + token * BLOCK, 4, sums + token);
    for (; token < tokens; token++)
        add_floats(weights, x + token * BLOCK, 1, sums + token);
}

INLINE void add_tile(const Matmul *matmul, int64_t tile, const float *x, int64_t tokens,
                     Sums *sums, Codebook codebook) {
    const Layer *layer = matmul->layer;
    int bits = layer->bits;
    for (int64_t group = 0; group < matmul->groups; group++) {
        Sums scales, zeros, weights[BLOCK];
        load_group(matmul, tile * matmul->groups + group, bits, layer->decoding, scales, zeros);
        int64_t stop = stop_block(layer, group);
        for (int64_t block = first_block(layer, group); block < stop; block++) {
            prefetch_block(block_at(matmul, tile, block, bits), 4);
            expand_block(matmul, block_at(matmul, tile, block, bits),
                         codebook_at(codebook, block), scales, zeros, weights);
            add_expanded(weights, x, tokens, sums);
            x += tokens * BLOCK;
        }
    }
}

OUTLINE void exact_tile(const Matmul *matmul, int64_t tile, const void *x, int64_t tokens,
                        Sums *sums) {
    add_tile(matmul, tile, x, tokens, sums, matmul->center != 0);
}

/* Apart, because its decoder among the others slows them by 3%. */
OUTLINE void exact_trellis_tile(const Matmul *matmul, int64_t tile, const void *x, int64_t tokens,
                                Sums *sums) {
    add_tile(matmul, tile, x, tokens, sums, STREAM_START);
}
