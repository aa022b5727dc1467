/* Reading a tile of a packed layer: its blocks of codes and its groups' scales. */
#pragma once

enum { PREFETCH_BYTES = 2048 };

INLINE const char *block_at(const Product *product, int64_t tile, int64_t block, int bits) {
    return section(product->layer, product->layer->codes) +
           (tile * product->blocks + block) * bits * TILE * 4;
}

/* How a block's codes become levels. A stream of a trellis is two blocks. */
typedef enum { NO_CODEBOOK, ONE_TABLE, STREAM_START, STREAM_END } Codebook;

INLINE Codebook codebook_at(Codebook codebook, int64_t block) {
    return codebook < STREAM_START ? codebook : block & 1 ? STREAM_END : STREAM_START;
}

INLINE words spare_bits(const words packed[3]) {
    return (packed[0] >> 3 & 0x11111111) | (packed[1] >> 2 & 0x22222222) |
           (packed[2] >> 1 & 0x44444444);
}

#include "trellis.h"

/* The inverse of join_steps, for 2, 3 or 4 bits. */
INLINE void decode(const char *from, int bits, Codebook codebook, const words tables[2],
                   words *steps) {
    if (codebook == STREAM_START)
        return decode_half_stream(from, 0, bits, tables, steps);
    if (codebook == STREAM_END)
        return decode_half_stream(from - bits * TILE * 4, 1, bits, tables, steps);
    words packed[4];
    UNROLL
    for (int i = 0; i < bits; i++)
        packed[i] = load_words(from + i * TILE * 4);
    if (bits == 2) {
        UNROLL
        for (int step = 0; step < STEPS; step++) {
            words word = packed[step / 4];
            steps[step] = codebook ? look_up(tables[step % 2], word >> (step & 2) * 2 & 0x0f0f0f0f)
                                   : word >> step % 4 * 2 & 0x03030303;
        }
        return;
    }
    if (bits == 3)
        packed[3] = spare_bits(packed);
    UNROLL
    for (int step = 0; step < STEPS; step++) {
        words codes = packed[step / 2] >> step % 2 * 4 & (bits == 3 ? 0x07070707 : 0x0f0f0f0f);
        steps[step] = codebook ? look_up(tables[0], codes) : codes;
    }
}

INLINE void prefetch_block(const char *block, int bits) {
    UNROLL
    for (int line = 0; line < bits; line++)
        prefetch(block, PREFETCH_BYTES + line * TILE * 4);
}

/* A weight is (decoded - zero) * scale, where a codebook's center is already taken off. */
INLINE void load_group(const Product *product, int64_t index, int bits, bool codebook,
                       floats *scales, floats *zeros) {
    const Layer *layer = product->layer;
    prefetch(section(layer, layer->scales), (index + 16) * TILE * width_of(layer->scale_type));
    if (!codebook)
        prefetch(section(layer, layer->levels), (index + 16) * TILE * zero_width(bits));
    UNROLL
    for (int part = 0; part < PER_TILE; part++) {
        int64_t at = index * TILE + part * LANES;
        scales[part] = load(section(layer, layer->scales), at, layer->scale_type);
        if (codebook) {
            scales[part] *= product->unit;
            zeros[part] = splat(product->zero);
        } else {
            const char *from = section(layer, layer->levels) + at * zero_width(bits);
            zeros[part] = to_floats((ints)(bits == 8 ? widen_shorts(from) : widen_bytes(from)));
        }
    }
}
