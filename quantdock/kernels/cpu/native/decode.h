/* From a block of codes to its levels, a byte each. */
#pragma once

#include "trellis.h"

/* How a block's codes become levels. A stream of a trellis is two blocks. */
typedef enum { NO_CODEBOOK, ONE_TABLE, TWO_TABLES, STREAM_START, STREAM_END } Codebook;

/* The steps of a block that a group has. */
typedef struct {
    int first, stop;
} Steps;

static const Steps ALL_STEPS = {0, STEPS};
enum { HALF_BLOCK = BLOCK / 2 };

/* Whether a dot product begins at its segment's `start`. */
INLINE bool is_centered(int bits, Codebook codebook) {
    return codebook ? codebook != TWO_TABLES : center_of_codes(bits);
}

/* Levels of a whole byte are multiplied a nibble at a time. The upper nibbles of 8-bit codes follow
 * the lower ones, and those of a codebook are in its second table. */
INLINE bool has_two_planes(int bits, Codebook codebook) {
    return bits == 8 || codebook == TWO_TABLES;
}

INLINE int plane_bits(int bits) { return bits == 8 ? 4 : bits; }

INLINE const char *upper_plane(const char *block, int bits) {
    return block + (bits - plane_bits(bits)) * TILE * 4;
}

INLINE Codebook codebook_at(Codebook codebook, int64_t block) {
    return codebook < STREAM_START ? codebook : block & 1 ? STREAM_END : STREAM_START;
}

/* The inverse of join_steps, for up to 6 bits. */
INLINE void decode(const char *from, int bits, Codebook codebook, const words *tables,
                   words *steps) {
    if (codebook == STREAM_START)
        return decode_half_stream(from, 0, bits, tables, steps);
    if (codebook == STREAM_END)
        return decode_half_stream(from - bits * TILE * 4, 1, bits, tables, steps);
    words packed[6];
    UNROLL
    for (int i = 0; i < bits; i++)
        packed[i] = load_words(from + i * TILE * 4);
    if (bits == 3)
        packed[3] = spare_bits(packed);
    UNROLL
    for (int step = 0; step < STEPS; step++) {
        int place = step * (bits == 3 ? 4 : bits), i = place / 8, held = 8 - place % 8;
        if (bits == 2 && codebook) {
            steps[step] = look_up(tables[step % 2], packed[i] >> (place & 4) & 0x0f0f0f0f);
            continue;
        }
        words codes = packed[i] >> place % 8 & in_each_byte(0, MIN(held, bits));
        if (held < bits)
            codes |= packed[i + 1] << held & in_each_byte(held, bits);
        steps[step] = codebook ? look_up(tables[0], codes) : codes;
    }
}

/* Where `bits` is no constant. At 8 bits, it joins the two planes. */
INLINE void decode_any_width(const char *block, int bits, Codebook codebook, const words *tables,
                             words steps[STEPS]) {
    words high[STEPS];
    if (bits == 2)
        decode(block, 2, codebook, tables, steps);
    else if (bits == 3)
        decode(block, 3, codebook, tables, steps);
    else if (bits == 5 && !codebook)
        decode(block, 5, NO_CODEBOOK, tables, steps);
    else if (bits == 6 && !codebook)
        decode(block, 6, NO_CODEBOOK, tables, steps);
    else
        decode(block, 4, codebook, tables, steps);
    if (bits == 8) {
        decode(upper_plane(block, 8), 4, NO_CODEBOOK, tables, high);
        UNROLL
        for (int step = 0; step < STEPS; step++)
            steps[step] |= high[step] << 4;
    }
}

TARGET static void unpack_tiles(void *context, int64_t first, int64_t stop) {
    const Codes call = *(const Codes *)context;
    int bits = call.layer->bits;
    for (int64_t row = first * TILE; row < stop * TILE; row += LANES) {
        const uint32_t *block = words_of(&call, row);
        for (int64_t column = 0; column < call.columns; column += BLOCK, block += bits * TILE) {
            words steps[STEPS];
            decode_any_width((const char *)block, bits, NO_CODEBOOK, NULL, steps);
            for (int lane = 0; lane < LANES; lane++)
                for (int step = 0; step < STEPS; step++)
                    memcpy(call.codes + (row + lane) * call.columns + column + 4 * step,
                           (const uint32_t *)&steps[step] + lane, 4);
        }
    }
}
