/* RotorQuant's trellis, as weight/trellis.py defines it. A stream is two blocks. Each eight columns
 * are the nibbles of one word, and the codes before theirs are the same nibbles of earlier words. */
#pragma once

#include "blocks.h"

enum { PLACES = 8, LONGEST_DELAY = 5 };

/* The stream goes on from a column's last code to the next column's first. */
INLINE words next_columns(words word) { return word << 8 | word >> 28 | (word >> 20 & 0xf0); }

INLINE words codes_at(const char *stream, int place, int bits) {
    int own = place & (PLACES - 1);
    words packed[4];
    UNROLL
    for (int i = 0; i < bits; i++) {
        packed[i] = load_words(stream + (own / 4 * bits + i) * TILE * 4);
        packed[i] = place < 0 ? next_columns(packed[i]) : packed[i];
    }
    if (bits == 2)
        return packed[own % 4 / 2] >> own % 2 * 2 & 0x33333333;
    if (bits == 3)
        return own % 4 == 3 ? spare_bits(packed) : packed[own % 4] & 0x77777777;
    return packed[own % 4];
}

/* x86 looks at no more of a byte than its low nibble and its top bit, which small nibbles clear. */
INLINE words pick(words table, words nibbles, int high, bool are_small) {
#if defined(__x86_64__) && LANES >= 8
    if (are_small)
        return look_up(table, nibbles >> 4 * high);
#endif
    return look_up(table, nibbles >> 4 * high & 0x0f0f0f0f);
}

INLINE void decode_half_stream(const char *stream, int half, int bits, const words tables[2],
                               words *steps) {
    UNROLL
    for (int i = 0; i < 4; i++) {
        words code[LONGEST_DELAY + 1], first, second;
        UNROLL
        for (int delay = 0; delay < 12 / bits; delay++)
            code[delay] = codes_at(stream, 4 * half + i - delay, bits);
        if (bits == 2) {
            first = code[0] ^ (code[2] ^ code[5]) << 1;
            second = code[3] ^ code[4] ^ code[1] << 1;
        } else { /* at 4 bits the second table has its own shift and XOR built in */
            first = code[0] ^ code[bits == 3 ? 3 : 2] ^
                    (code[2] >> 1 & (bits == 3 ? 0x33333333 : 0x77777777));
            second = code[1];
        }
        UNROLL
        for (int high = 0; high < 2; high++)
            steps[2 * i + high] = pick(tables[0], first, high, bits < 4) +
                                  pick(tables[1], second, high, bits < 4);
    }
}
