/* The fast mode: a tile of outputs times a chunk of rounded tokens. Each block is decoded once and
 * meets every token. The arithmetic of a token does not depend on its batch. */
#pragma once

#include "decode.h"
#ifdef USES_AMX
#include "amx.h"
#endif

enum { TOKENS_AT_ONCE = 4 };

/* Parts `first` to `stop` of the tile. The counts are constants, so the sums stay in registers. */
INLINE void add_tokens(const words steps[PER_TILE][STEPS], Steps own, int first, int stop,
                       bool centered, const Group *group, bool ends_group, const Segment *segments,
                       int tokens, Sums *sums) {
    ints partial[TOKENS_AT_ONCE][PER_TILE];
    UNROLL
    for (int token = 0; token < tokens; token++) {
        UNROLL
        for (int part = first; part < stop; part++)
            partial[token][part] = (ints){0} + (centered ? segments[token].start : 0);
    }
    UNROLL
    for (int step = own.first; step < own.stop; step++) {
        UNROLL
        for (int token = 0; token < tokens; token++) {
            ints values = (ints){0} + four_bytes(segments[token].values + 4 * step);
            UNROLL
            for (int part = first; part < stop; part++)
                partial[token][part] =
                    add_products(partial[token][part], steps[part][step], values);
        }
    }
    UNROLL
    for (int token = 0; token < tokens; token++) {
        float scale = segments[token].scale, group_sum = segments[token].group_sum;
        UNROLL
        for (int part = first; part < stop; part++) {
            floats products = to_floats(total(partial[token][part]));
            floats sum = MULTIPLY_ADD(products, group->scales[part] * scale, sums[token][part]);
            sums[token][part] =
                ends_group ? SUBTRACT_PRODUCT(group->deficits[part], splat(group_sum), sum) : sum;
        }
    }
}

INLINE void decode_own(const char *from, Steps own, int bits, Codebook codebook,
                       const words *tables, words steps[STEPS]) {
    words all[STEPS];
    decode(from, bits, codebook, tables, all);
    UNROLL
    for (int step = own.first; step < own.stop; step++)
        steps[step] = all[step];
}

INLINE void add_block(const char *block, Steps own, int bits, Codebook codebook,
                      const words *tables, const Group *group, bool ends_group,
                      const Segment *segments, int64_t tokens, Sums *sums) {
    bool centered = is_centered(bits, codebook);
    if (tokens >= TOKENS_AT_ONCE) {
        words steps[PER_TILE][STEPS];
        UNROLL
        for (int part = 0; part < PER_TILE; part++)
            decode_own(block + part * sizeof(words), own, bits, codebook, tables, steps[part]);
        for (; tokens >= TOKENS_AT_ONCE; tokens -= TOKENS_AT_ONCE) {
            __asm__("" : "+m"(steps)); /* keeps the codes in memory and the sums in registers */
            add_tokens(steps, own, 0, PER_TILE, centered, group, ends_group, segments,
                       TOKENS_AT_ONCE, sums);
            segments += TOKENS_AT_ONCE;
            sums += TOKENS_AT_ONCE;
        }
        if (!tokens)
            return;
        __asm__("" : "+r"(block)); /* decoding again beats keeping a second copy */
    }
    UNROLL
    for (int part = 0; part < PER_TILE; part++) {
        words steps[PER_TILE][STEPS];
        decode(block + part * sizeof(words), bits, codebook, tables, steps[part]);
        _Pragma("GCC unroll 1")
        for (int64_t token = 0; token < tokens; token++)
            add_tokens(steps, own, part, part + 1, centered, group, ends_group, segments + token, 1,
                       sums + token);
    }
}

INLINE void add_planes(const char *block, Steps own, int bits, Codebook codebook,
                       const words tables[2], const Group *group, bool ends_group,
                       const Segment *segments, int64_t tokens, Sums *sums) {
    if (has_two_planes(bits, codebook)) {
        Group high;
        UNROLL
        for (int part = 0; part < PER_TILE; part++)
            high.scales[part] = group->scales[part] * 16;
        add_block(upper_plane(block, bits), own, 4, codebook, tables + 1, &high, false, segments,
                  tokens, sums);
    }
    add_block(block, own, plane_bits(bits), codebook, tables, group, ends_group, segments, tokens,
              sums);
}

/* Groups of half a block leave out the steps in which their segments are zero. */
INLINE void halves_tile(const Matmul *matmul, int64_t tile, const Segment *segments, int64_t tokens,
                        Sums *sums, int bits, Codebook codebook) {
    const words tables[2] = {repeat_table(matmul->tables[0]), repeat_table(matmul->tables[1])};
    const char *block = block_at(matmul, tile, 0, bits);
    for (int64_t index = 0; index < matmul->groups; block += bits * TILE * 4) {
        prefetch_block(block, bits);
        UNROLL
        for (int first = 0; first < STEPS; first += STEPS / 2) {
            if (index == matmul->groups)
                return;
            Group group = group_at(matmul, tile, index, bits, codebook);
            add_planes(block, (Steps){first, first + STEPS / 2}, bits, codebook, tables, &group,
                       true, segments, tokens, sums);
            index++, segments += tokens;
        }
    }
}

INLINE void integer_tile(const Matmul *matmul, int64_t tile, const Segment *segments,
                         int64_t tokens, Sums *sums, int bits, Codebook codebook, bool in_halves) {
    if (in_halves)
        return halves_tile(matmul, tile, segments, tokens, sums, bits, codebook);
    const words tables[2] = {repeat_table(matmul->tables[0]), repeat_table(matmul->tables[1])};
    for (int64_t index = 0; index < matmul->groups; index++, segments += tokens) {
        Group group = group_at(matmul, tile, index, bits, codebook);
        const char *block = block_at(matmul, tile, first_block(matmul->layer, index), bits);
        const char *last = block_at(matmul, tile, stop_block(matmul->layer, index) - 1, bits);
        for (; block < last; block += bits * TILE * 4, segments += tokens) {
            prefetch_block(block, bits);
            add_planes(block, ALL_STEPS, bits, codebook, tables, &group, false, segments, tokens,
                       sums);
            if (codebook == STREAM_START && block + bits * TILE * 4 < last) {
                block += bits * TILE * 4, segments += tokens;
                prefetch_block(block, bits);
                add_planes(block, ALL_STEPS, bits, STREAM_END, tables, &group, false, segments,
                           tokens, sums);
            }
        }
        prefetch_block(block, bits);
        add_planes(block, ALL_STEPS, bits, codebook_at(codebook, 1), tables, &group, true, segments,
                   tokens, sums);
    }
}

INLINE void batch_tile(const Matmul *matmul, int64_t tile, const Segment *segments,
                       int64_t tokens, Sums *sums, int bits, Codebook codebook, bool in_halves) {
#ifdef USES_AMX
    if (tokens >= AMX_FEWEST_TOKENS) {
        for (int64_t at = 0; at < tokens; at += AMX_TOKENS)
            amx_tile(matmul, tile, segments + at, tokens, tokens - at, sums + at, bits, codebook);
        return;
    }
#endif
    integer_tile(matmul, tile, segments, tokens, sums, bits, codebook, in_halves);
}

INLINE void refine_tile(const Matmul *matmul, int64_t tile, const Refinement *refinements,
                        int64_t count, Sums *sums, int bits, Codebook codebook) {
    const words tables[2] = {repeat_table(matmul->tables[0]), repeat_table(matmul->tables[1])};
    for (const Refinement *next = refinements; next < refinements + count; next++) {
        Group group = group_at(matmul, tile, next->group, bits, codebook);
        const char *block = block_at(matmul, tile, next->block, bits);
        add_planes(block, ALL_STEPS, bits, codebook_at(codebook, next->block), tables, &group, true,
                   &next->remainder, 1, sums);
    }
}

typedef void TileLoop(const Matmul *, int64_t tile, const void *segments, int64_t count, Sums *);

typedef struct {
    TileLoop *one, *many, *refine;
} Loops;

#define TILE_LOOP(name)                                                                            \
    OUTLINE void name(const Matmul *matmul, int64_t tile, const void *segments, int64_t count,     \
                      Sums *sums)

/* Separate functions for one token and for many give each its own register allocation. */
#define LOOPS(name, refine, ...)                                                                   \
    TILE_LOOP(name##_one) {                                                                        \
        Sums in_registers[1] = {0};                                                                \
        integer_tile(matmul, tile, segments, 1, in_registers, __VA_ARGS__);                        \
        memcpy(sums, in_registers, count * sizeof(Sums));                                          \
    }                                                                                              \
    TILE_LOOP(name##_many) { batch_tile(matmul, tile, segments, count, sums, __VA_ARGS__); }       \
    static const Loops name = {name##_one, name##_many, refine};

#define INTEGER_LOOPS(name, bits, codebook)                                                        \
    TILE_LOOP(name##_refine) {                                                                     \
        refine_tile(matmul, tile, segments, count, sums, bits, codebook);                          \
    }                                                                                              \
    LOOPS(name, name##_refine, bits, codebook, false)

#define WITH_HALVES(name, bits, codebook)                                                          \
    INTEGER_LOOPS(name, bits, codebook)                                                            \
    LOOPS(name##_halves, name##_refine, bits, codebook, true)

WITH_HALVES(affine2, 2, NO_CODEBOOK)
WITH_HALVES(affine3, 3, NO_CODEBOOK)
WITH_HALVES(affine4, 4, NO_CODEBOOK)
WITH_HALVES(affine5, 5, NO_CODEBOOK)
WITH_HALVES(affine6, 6, NO_CODEBOOK)
WITH_HALVES(affine8, 8, NO_CODEBOOK)
INTEGER_LOOPS(codebook2, 2, ONE_TABLE)
INTEGER_LOOPS(codebook3, 3, ONE_TABLE)
WITH_HALVES(codebook4, 4, ONE_TABLE)
INTEGER_LOOPS(wide_levels, 4, TWO_TABLES)
INTEGER_LOOPS(trellis2, 2, STREAM_START)
INTEGER_LOOPS(trellis3, 3, STREAM_START)
INTEGER_LOOPS(trellis4, 4, STREAM_START)
