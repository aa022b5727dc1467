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

/* A weight is (decoded - center - zero) * scale + offset. */
typedef struct {
    Sums scales, zeros, offsets;
} Terms;

/* Term 0 is the scales and term 1 the offsets. */
INLINE void load_multiples(const char *from, const char *supers, int type, int term, Sums to) {
    UNROLL
    for (int part = 0; part < PER_TILE; part++) {
        int at = term * TILE + part * LANES;
        ints multiples = type == MULTIPLES ? (ints)widen_bytes(from + at) - 128
                                           : (ints)widen_bytes(from + at % TILE) >> 4 * term & 15;
        to[part] = to_floats(multiples) * load(supers, at, FLOAT16);
    }
}

INLINE void load_floats(const char *from, int type, int term, Sums to) {
    UNROLL
    for (int part = 0; part < PER_TILE; part++) {
        int at = term * TILE + part * LANES;
        if (type == POWERS_OF_TWO) /* the least is subnormal */
            to[part] = (floats)larger((ints)(widen_bytes(from + at) << 23), (ints){0} + (1 << 22));
        else
            to[part] = load(from, at, type);
    }
}

INLINE Terms load_terms(const Matmul *matmul, int64_t tile, int64_t group, int bits,
                        bool codebook) {
    const Layer *layer = matmul->layer;
    int64_t index = tile * matmul->groups + group, type = layer->scale_type;
    const char *from = section(layer, layer->scales) + index * matmul->group_bytes;
    bool has_offsets = !codebook && layer->decoding == OFFSETS;
    Terms terms = {0};
    prefetch(from, 16 * matmul->group_bytes);
    if (type >= MULTIPLES) {
        const char *supers =
            section(layer, layer->supers) +
            (tile * matmul->super_blocks + super_block(layer, group)) * matmul->super_bytes;
        prefetch(supers, 256);
        if (!codebook && type == NIBBLE_MULTIPLES) {
            load_multiples(from, supers, NIBBLE_MULTIPLES, 0, terms.scales);
            load_multiples(from, supers, NIBBLE_MULTIPLES, 1, terms.offsets);
        } else {
            load_multiples(from, supers, MULTIPLES, 0, terms.scales);
            if (has_offsets)
                load_multiples(from, supers, MULTIPLES, 1, terms.offsets);
        }
    } else {
        load_floats(from, type, 0, terms.scales);
        if (has_offsets)
            load_floats(from, type, 1, terms.offsets);
    }
    UNROLL
    for (int part = 0; part < PER_TILE; part++) {
        terms.zeros[part] = splat(matmul->zero);
        if (codebook)
            terms.scales[part] *= matmul->unit;
    }
    if (!codebook && layer->has_zeros) {
        from = section(layer, layer->levels) + index * TILE * zero_width(bits);
        prefetch(from, 16 * TILE * zero_width(bits));
        UNROLL
        for (int part = 0; part < PER_TILE; part++, from += LANES * zero_width(bits)) {
            ints zeros = (ints)(bits == 8 ? widen_shorts(from) : widen_bytes(from));
            terms.zeros[part] = to_floats(zeros - center_of_codes(bits));
        }
    }
    return terms;
}

/* A weight is (decoded - center) * scale - deficit. */
typedef struct {
    Sums scales, deficits;
} Group;

INLINE Group group_at(const Matmul *matmul, int64_t tile, int64_t index, int bits, bool codebook) {
    Terms terms = load_terms(matmul, tile, index, bits, codebook);
    Group group;
    UNROLL
    for (int part = 0; part < PER_TILE; part++) {
        floats scales = group.scales[part] = terms.scales[part];
        group.deficits[part] = MULTIPLY_ADD(terms.zeros[part], scales, -terms.offsets[part]);
    }
    return group;
}
