/* The fast mode on AMX, for up to 16 tokens at a time. A decoded block is already in the layout
 * that AMX multiplies by. The sums are scaled as in integer.h, so they have the same bits. */
#pragma once

#include "decode.h"

enum { AMX_TOKENS = 16, AMX_FEWEST_TOKENS = 8 };
/* Each block is decoded, multiplied, stored and scaled in different turns, so that none waits. */
enum { MULTIPLY_LAG = 1, STORE_LAG = 2, SCALE_LAG = 4, RING = 8 };

typedef struct {
    words codes[STEPS];
    ints products[AMX_TOKENS];
    Group group;
    const Segment *segments;
    bool ends_group;
} Turn;

typedef struct {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} Shapes;

/* Registers 0 and 1 hold sums, 2 and 3 tokens, and 4 and 5 codes. Turns alternate between them. */
INLINE void configure_amx(Shapes *before) {
    static const Shapes ours = {1, {0}, {64, 64, BLOCK, BLOCK, 64, 64}, {16, 16, 16, 16, STEPS, STEPS}};
    __asm__ volatile("sttilecfg %0; ldtilecfg %1" : "=m"(*before) : "m"(ours));
}

/* Other libraries, such as ggml, set a thread's shapes only once. Empty ones release the tiles. */
INLINE void restore_amx(const Shapes *before) { __asm__ volatile("ldtilecfg %0" ::"m"(*before)); }

#define AMX_MULTIPLY(sums, tokens, weights, turn)                                            \
    __asm__ volatile("tilezero %%" sums "; tileloadd (%0,%1), %%" tokens                     \
                     "; tileloadd (%2,%3), %%" weights "; tdpbsud %%" weights ", %%" tokens  \
                     ", %%" sums ::"r"((turn)->segments),                                    \
                     "r"(sizeof(Segment)), "r"((turn)->codes), "r"(sizeof(words))            \
                     : "memory")
#define AMX_STORE(sums, turn) \
    __asm__ volatile("tilestored %%" sums ", (%0,%1)" ::"r"((turn)->products), "r"(sizeof(ints)) : "memory")

INLINE void scale_products(const Turn *turn, bool centered, floats sums[AMX_TOKENS]) {
    const Segment *segments = turn->segments;
    floats scales = turn->group.scales[0], deficits = turn->group.deficits[0];
    UNROLL
    for (int token = 0; token < AMX_TOKENS; token++) {
        floats products = to_floats(turn->products[token] + (centered ? segments[token].start : 0));
        sums[token] = MULTIPLY_ADD(products, scales * segments[token].scale, sums[token]);
    }
    if (turn->ends_group) {
        UNROLL
        for (int token = 0; token < AMX_TOKENS; token++)
            sums[token] = MULTIPLY_ADD(-deficits, splat(segments[token].group_sum), sums[token]);
    }
}

/* Does the later stages that fall in turn `now`, of blocks among the first `count`. */
INLINE void follow_up(Turn ring[RING], uint64_t now, uint64_t count, bool centered,
                      floats sums[AMX_TOKENS]) {
    uint64_t multiplied = now - MULTIPLY_LAG, stored = now - STORE_LAG, scaled = now - SCALE_LAG;
    if (multiplied < count && multiplied % 2)
        AMX_MULTIPLY("tmm1", "tmm3", "tmm5", ring + multiplied % RING);
    else if (multiplied < count)
        AMX_MULTIPLY("tmm0", "tmm2", "tmm4", ring + multiplied % RING);
    if (stored < count && stored % 2)
        AMX_STORE("tmm1", ring + stored % RING);
    else if (stored < count)
        AMX_STORE("tmm0", ring + stored % RING);
    if (scaled < count)
        scale_products(ring + scaled % RING, centered, sums);
}

/* Rows past `tokens` read other segments, or the slack after the last, and are dropped. */
INLINE void amx_tile(const Matmul *matmul, int64_t tile, const Segment *segments, int64_t stride,
                     int64_t tokens, Sums *result, int bits, Codebook codebook) {
    const words tables[2] = {repeat_table(matmul->tables[0]), repeat_table(matmul->tables[1])};
    Turn ring[RING];
    floats sums[AMX_TOKENS] = {0};
    uint64_t now = 0;
    bool centered = is_centered(bits, codebook);
    for (int64_t index = 0; index < matmul->groups; index++) {
        Group group = group_at(matmul, tile, index, bits, codebook);
        const char *block = block_at(matmul, tile, first_block(matmul->layer, index), bits);
        const char *last = block_at(matmul, tile, stop_block(matmul->layer, index) - 1, bits);
        for (; block <= last; block += bits * TILE * 4, segments += stride) {
            prefetch_block(block, bits);
            for (int high = has_two_planes(bits, codebook); high >= 0; high--, now++) {
                Turn *turn = ring + now % RING;
                decode(high ? upper_plane(block, bits) : block, plane_bits(bits),
                       codebook_at(codebook, now), tables + high, turn->codes);
                turn->group = group;
                turn->group.scales[0] *= high ? 16.0f : 1.0f;
                turn->segments = segments, turn->ends_group = block == last && !high;
                follow_up(ring, now, now + 1, centered, sums);
            }
        }
    }
    for (uint64_t count = now; now < count + SCALE_LAG; now++)
        follow_up(ring, now, count, centered, sums);
    UNROLL
    for (int token = 0; token < AMX_TOKENS; token++)
        if (token < tokens)
            result[token][0] = sums[token];
}
