/* A work item is one tile of outputs times one chunk of tokens. */
#include "exact.h"
#include "integer.h"

INLINE const Loops *choose_loops(const Product *product) {
    static const Loops exact = {exact_tile, exact_tile, NULL};
    static const Loops *const affine[] = {[2] = &affine2, &affine3, &affine4, [8] = &affine8};
    static const Loops *const codebook[] = {[2] = &codebook2, &codebook3, &codebook4};
    static const Loops *const trellis[] = {[2] = &trellis2, &trellis3, &trellis4};
    static const Loops exact_trellis = {exact_trellis_tile, exact_trellis_tile, NULL};
    if (product->layer->decoding == TRELLIS)
        return product->exact ? &exact_trellis : trellis[product->layer->bits];
    return product->exact ? &exact : (product->center ? codebook : affine)[product->layer->bits];
}

INLINE void write_tile(const Product *product, int64_t tile, int64_t start, int64_t tokens,
                       const Sums *sums) {
    int64_t outputs = product->layer->outputs;
    for (int64_t part = 0, at = tile * TILE; part < PER_TILE && at < outputs; part++, at += LANES) {
        floats bias = {0};
        if (product->bias.count)
            bias = load_within(product->bias.data, at, outputs, product->bias.type);
        for (int64_t token = 0; token < tokens; token++) {
            char *y = element(&product->y, output_row(product, start + token), 0);
            store_within(y, at, outputs, product->y.type, sums[token][part] + bias);
        }
    }
}

/* Items run through every tile of one chunk before the next, whose activations stay cached. */
TARGET static void multiply_tiles(void *context, int64_t first, int64_t stop) {
    const Product *product = context;
    const Loops *loops = choose_loops(product);
#ifdef USES_AMX
    bool uses_amx = !product->exact && product->chunk >= AMX_FEWEST_TOKENS;
    Shapes before;
    if (uses_amx)
        configure_amx(&before);
#endif
    for (int64_t item = first; item < stop; item++) {
        int64_t tile = item % product->tiles, start = item / product->tiles * product->chunk;
        int64_t tokens = MIN(product->chunk, product->tokens - start);
        const char *segments =
            product->activations + start * product->segments * segment_bytes(product);
        Sums sums[CHUNK];
        memset(sums, 0, tokens * sizeof(Sums));
        (tokens == 1 ? loops->one : loops->many)(product, tile, segments, tokens, sums);
        for (int64_t token = start; token < start + tokens; token++)
            if (product->refinement_counts[token])
                loops->refine(product, tile, product->refinements + token * product->segments,
                              product->refinement_counts[token], sums + token - start);
        write_tile(product, tile, start, tokens, sums);
    }
#ifdef USES_AMX
    if (uses_amx)
        restore_amx(&before);
#endif
}
