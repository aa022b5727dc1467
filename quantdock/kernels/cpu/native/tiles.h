/* A work item is one tile of outputs times one chunk of tokens. */
#pragma once

#include "exact.h"
#include "integer.h"

INLINE const Loops *choose_loops(const Matmul *matmul) {
    static const Loops exact = {exact_tile, exact_tile, NULL};
    static const Loops exact_halves = {exact_halves_tile, exact_halves_tile, NULL};
    static const Loops exact_trellis = {exact_trellis_tile, exact_trellis_tile, NULL};
    static const Loops *const affine[2][9] = {
        {[2] = &affine2, &affine3, &affine4, &affine5, &affine6, [8] = &affine8},
        {[2] = &affine2_halves, &affine3_halves, &affine4_halves, &affine5_halves, &affine6_halves,
         [8] = &affine8_halves},
    };
    static const Loops *const codebook[2][5] = {
        {[2] = &codebook2, &codebook3, &codebook4},
        {[2] = &codebook2, &codebook3, &codebook4_halves},
    };
    static const Loops *const trellis[] = {[2] = &trellis2, &trellis3, &trellis4};
    const Layer *layer = matmul->layer;
    bool in_halves = layer->scale_span == HALF_BLOCK;
    if (layer->decoding == TRELLIS)
        return matmul->exact ? &exact_trellis : trellis[layer->bits];
    if (matmul->exact)
        return in_halves ? &exact_halves : &exact;
    if (layer->decoding == WIDE_LEVELS)
        return &wide_levels;
    return matmul->has_table ? codebook[in_halves][layer->bits] : affine[in_halves][layer->bits];
}

INLINE void write_tile(const Matmul *matmul, int64_t tile, int64_t start, int64_t tokens,
                       const Sums *sums) {
    int64_t outputs = matmul->layer->outputs;
    for (int64_t part = 0, at = tile * TILE; part < PER_TILE && at < outputs; part++, at += LANES) {
        floats bias = {0};
        if (matmul->bias.count)
            bias = load_within(matmul->bias.data, at, outputs, matmul->bias.type);
        for (int64_t token = 0; token < tokens; token++) {
            char *y = element(&matmul->y, output_row(matmul, start + token), 0);
            store_within(y, at, outputs, matmul->y.type, sums[token][part] + bias);
        }
    }
}

/* Items run through every tile of one chunk before the next, whose activations stay cached. */
TARGET static void multiply_tiles(void *context, int64_t first, int64_t stop) {
    const Matmul *matmul = context;
    const Loops *loops = choose_loops(matmul);
#ifdef USES_AMX
    bool uses_amx = !matmul->exact && matmul->chunk >= AMX_FEWEST_TOKENS;
    Shapes before;
    if (uses_amx)
        configure_amx(&before);
#endif
    for (int64_t item = first; item < stop; item++) {
        int64_t tile = item % matmul->tiles, start = item / matmul->tiles * matmul->chunk;
        int64_t tokens = MIN(matmul->chunk, matmul->tokens - start);
        const char *segments =
            matmul->activations + start * matmul->segments * segment_bytes(matmul);
        Sums sums[CHUNK];
        memset(sums, 0, tokens * sizeof(Sums));
        (tokens == 1 ? loops->one : loops->many)(matmul, tile, segments, tokens, sums);
        for (int64_t token = start; token < start + tokens; token++)
            if (matmul->refinement_counts[token])
                loops->refine(matmul, tile, matmul->refinements + token * matmul->segments,
                              matmul->refinement_counts[token], sums + token - start);
        write_tile(matmul, tile, start, tokens, sums);
    }
#ifdef USES_AMX
    if (uses_amx)
        restore_amx(&before);
#endif
}
