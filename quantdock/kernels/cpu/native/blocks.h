/* Reading a tile of a packed layer: its blocks of codes and its groups' scales. */
#pragma once

#include "vector.h"

enum { PREFETCH_BYTES = 2048 };

INLINE const char *block_at(const Matmul *matmul, int64_t tile, int64_t block, int bits) {
    return section(matmul->layer, matmul->layer->codes) +
           (tile * matmul->blocks + block) * bits * TILE * 4;
}

INLINE words spare_bits(const words packed[3]) {
    return (packed[0] >> 3 & 0x11111111) | (packed[1] >> 2 & 0x22222222) |
           (packed[2] >> 1 & 0x44444444);
}

INLINE void prefetch_block(const char *block, int bits) {
    UNROLL
    for (int line = 0; line < bits; line++)
        prefetch(block, PREFETCH_BYTES + line * TILE * 4);
}

/* A weight is (decoded - zero) * scale, where a codebook's center is already taken off. */
INLINE void load_group(const Matmul *matmul, int64_t index, int bits, bool codebook,
                       floats *scales, floats *zeros) {
    const Layer *layer = matmul->layer;
    prefetch(section(layer, layer->scales), (index + 16) * TILE * width_of(layer->scale_type));
    if (!codebook)
        prefetch(section(layer, layer->levels), (index + 16) * TILE * zero_width(bits));
    UNROLL
    for (int part = 0; part < PER_TILE; part++) {
        int64_t at = index * TILE + part * LANES;
        scales[part] = load(section(layer, layer->scales), at, layer->scale_type);
        if (codebook) {
            scales[part] *= matmul->unit;
            zeros[part] = splat(matmul->zero);
        } else {
            const char *from = section(layer, layer->levels) + at * zero_width(bits);
            zeros[part] = to_floats((ints)(bits == 8 ? widen_shorts(from) : widen_bytes(from)));
        }
    }
}

typedef struct {
    floats scales[PER_TILE], offsets[PER_TILE]; /* an offset is the scale times the zero point */
} Group;

INLINE Group group_at(const Matmul *matmul, int64_t tile, int64_t index, int bits, bool codebook) {
    Group group;
    load_group(matmul, tile * matmul->groups + index, bits, codebook, group.scales,
               group.offsets);
    UNROLL
    for (int part = 0; part < PER_TILE; part++)
        group.offsets[part] *= group.scales[part];
    return group;
}
