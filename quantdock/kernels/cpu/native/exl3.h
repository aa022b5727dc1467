/* EXL3's codes. A work item is 32 rows, two tiles, times one chunk of tokens.
 *
 * Sixteen columns of it are uint32[bits][16]. Each of the 16 lanes is an eighth of a tile's stream:
 * 32 windows, at the same bits in every lane, that belong to two rows. */
#pragma once

#include "activations.h"
#include "exact.h"

typedef Sums Exl3Block[2][BLOCK]; /* each lane's first row, then its second */
typedef void Expand(const char *block, int64_t decoding, Exl3Block weights);

/* The product's bits, masked, are two float16 numbers from 1/8 to 2, and the value is their sum. */
INLINE floats sum_of_halves(words product) {
    const uint32_t kept = 0x81ffe000, flipped = (0x3b60u << 13) + ((127 - 15) << 23);
    words upper = (words)((ints)product >> 3), lower = (words)((ints)(product << 16) >> 3);
    return (floats)((upper & kept) ^ flipped) + (floats)((lower & kept) ^ flipped);
}

INLINE floats sum_of_bytes(words product) {
    const float step = 0.00676727294921875f, start = (1024 + 4 * 128) * step - 10.3828125f;
    ints sum = total(add_products((ints){0}, (words){0} + 0x01010101, (ints)(product ^ 0x80808080)));
    return MULTIPLY_ADD(to_floats(sum), splat(step), splat(start));
}

INLINE void expand_exl3(const char *block, int64_t decoding, Exl3Block weights, int bits,
                           bool adds_bytes) {
    uint32_t multiplier = adds_bytes ? 0x83dcd12d : decoding == EXL3_MCG ? 0xcbac1fed : 89226354;
    uint32_t addend = !adds_bytes && decoding == EXL3_3INST ? 64248484 : 0;
    prefetch_block(block, 2 * bits);
    _Pragma("GCC unroll 1")
    for (int at = 0; at < 2 * PER_TILE; at++) {
        int part = at % PER_TILE, first_column = at / PER_TILE * TILE;
        const char *from = block + (first_column * bits + part * LANES) * 4;
        const char *last = from + (bits - 1) * TILE * 4;
        /* A lane's first windows begin in the lane before it, and a tile's first in its last. */
        ints wraps = ((lane_numbers() + part * LANES) & 7) == 0;
        words stream[9];
        stream[0] = (words)blend(wraps, (ints)load_words(last + 28), (ints)load_words(last - 4));
        UNROLL
        for (int i = 0; i < bits; i++)
            stream[i + 1] = load_words(from + i * TILE * 4);
        _Pragma("GCC unroll 32")
        for (int place = 0; place < 32; place++) {
            int end = (place + 1) * bits, word = (end + 31) / 32, shift = 32 * word - end;
            words window = stream[word] >> shift;
            if (shift > 16)
                window |= stream[word - 1] << (32 - shift);
            words product = (window & 0xffff) * multiplier + addend;
            int column = first_column + place / 8 * 2 + place % 2 + (place & 2) * 4;
            weights[place / 4 % 2][column][part] =
                adds_bytes ? sum_of_bytes(product) : sum_of_halves(product);
        }
    }
}

#define EXPAND(bits)                                                                          \
    TARGET static void expand##bits(const char *block, int64_t decoding, Exl3Block into) { \
        if (decoding == EXL3_MUL1)                                                         \
            expand_exl3(block, decoding, into, bits, true);                                \
        else                                                                                  \
            expand_exl3(block, decoding, into, bits, false);                               \
    }
EXPAND(1) EXPAND(2) EXPAND(3) EXPAND(4) EXPAND(5) EXPAND(6) EXPAND(7) EXPAND(8)

/* add_floats for one token, on both halves at once: one alone waits for each addition. */
INLINE void add_halves(const Exl3Block weights, const float *x, floats *first, floats *second) {
    Sums partial[2] = {0};
    UNROLL
    for (int column = 0; column < BLOCK; column++) {
        UNROLL
        for (int at = 0; at < 2 * PER_TILE; at++) {
            floats *sum = &partial[at / PER_TILE][at % PER_TILE];
            *sum = MULTIPLY_ADD(weights[at / PER_TILE][column][at % PER_TILE], splat(x[column]), *sum);
        }
    }
    for (int part = 0; part < PER_TILE; part++)
        first[part] += partial[0][part], second[part] += partial[1][part];
}

TARGET static void multiply_exl3(void *context, int64_t first, int64_t stop) {
    static Expand *const expands[] = {NULL,    expand1, expand2, expand3, expand4,
                                      expand5, expand6, expand7, expand8};
    const Matmul *matmul = context;
    const Layer *layer = matmul->layer;
    for (int64_t item = first; item < stop; item++) {
        int64_t pair = item % matmul->tiles, start = item / matmul->tiles * matmul->chunk;
        int64_t tokens = MIN(matmul->chunk, matmul->tokens - start);
        const float *x = (const float *)matmul->activations + start * layer->columns;
        Sums sums[2][CHUNK];
        for (int half = 0; half < 2; half++)
            memset(sums[half], 0, tokens * sizeof(Sums));
        for (int64_t block = 0; block < matmul->blocks; block++, x += tokens * BLOCK) {
            Exl3Block weights;
            const char *from = block_at(matmul, pair, block, 2 * layer->bits);
            expands[layer->bits](from, layer->decoding, weights);
            int64_t in_fours = tokens & -4;
            for (int half = 0; half < 2; half++)
                add_expanded(weights[half], x, in_fours, sums[half]);
            for (int64_t token = in_fours; token < tokens; token++)
                add_halves(weights, x + token * BLOCK, sums[0][token], sums[1][token]);
        }
        for (int64_t token = 0; token < tokens; token++)
            for (int half = 0; half < 2; half++)
                memcpy(matmul->unmixed + (start + token) * layer->rows + (2 * pair + half) * TILE,
                       sums[half][token], sizeof(Sums));
    }
}

/* The rows are in the lanes' order, which swaps two bits of their numbers. A Hadamard transform
 * commutes with that, so only the picks need to know. */
TARGET static void mix_outputs(void *context, int64_t first, int64_t stop) {
    const Matmul *matmul = context;
    const Layer *layer = matmul->layer;
    const uint32_t *picks = (const uint32_t *)section(layer, layer->levels);
    const char *scales = section(layer, layer->scales);
    for (int64_t token = first; token < stop; token++) {
        float *row = matmul->unmixed + token * layer->rows;
        butterfly_row(row, NULL, layer->rows, MIXED_ROWS);
        char *y = element(&matmul->y, output_row(matmul, token), 0);
        for (int64_t at = 0, outputs = layer->outputs; at < outputs; at += LANES) {
            floats values = {0};
            for (int lane = 0; lane < MIN(LANES, outputs - at); lane++)
                values[lane] = picks[at + lane] < layer->rows ? row[picks[at + lane]] : 0;
            values *= load_within(scales, at, outputs, layer->scale_type) * 0.08838834764831845f;
            if (matmul->bias.count)
                values += load_within(matmul->bias.data, at, outputs, matmul->bias.type);
            store_within(y, at, outputs, matmul->y.type, values);
        }
    }
}
