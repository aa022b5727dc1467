/* From a block of codes to its levels, a byte each. */
#pragma once

#include "trellis.h"

/* How a block's codes become levels. A stream of a trellis is two blocks. */
typedef enum { NO_CODEBOOK, ONE_TABLE, STREAM_START, STREAM_END } Codebook;

INLINE Codebook codebook_at(Codebook codebook, int64_t block) {
    return codebook < STREAM_START ? codebook : block & 1 ? STREAM_END : STREAM_START;
}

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
