/* A low-bit KV cache: quantdock/cache says what a row and its copy hold.
 *
 * A page keeps the rows of 32 tokens together, in the order that integer dot products want:
 * the keys [2, width / 32], the values [width / 16], the keys' scales, the values' and the tickets.
 * Keys and values are units of 32 x 16 codes, to be summed over the 32 with one of the 16 in each
 * lane: columns x tokens for keys, and tokens x columns for values.
 * A unit is `bits` words for each lane. Code r lies in byte r % 4 of a word, as `place_of` says. */
#pragma once

#include "paged.h"

enum { RUN = 32, RECENT = 32, MAX_WIDTH = 256 };
enum { KEYS, VALUES, QUERIES, KEYS_BACK, VALUES_BACK, MATRICES };

/* As CacheState. */
struct LowBit {
    int64_t bits, width;
    const uint16_t *matrices;
    const float *offsets;
    uint8_t *copies;
    int64_t capacity;
    uint32_t *tickets;
};

/* The end of a row, and the tag of its copy. */
typedef struct {
    uint16_t scales[2];
    uint32_t ticket;
} Trailer;

typedef struct {
    uint16_t scales[2][RUN];
    uint32_t tickets[RUN];
} Trailers;

typedef struct {
    const CacheWrite *write; /* has no keys in a layer that reads another's pages */
    AttentionItems items;
    uint32_t *tickets; /* [tokens, cached heads] */
    uint8_t *fresh;    /* the same tokens' rows in 8 bits */
} LowBitStep;

/* Stores the step's keys and values, and attends. */
Error attend_low_bit(const CacheWrite *write, const Attention *call);

static inline int64_t side_bytes(const LowBit *cache) {
    return RUN * cache->width * cache->bits / 8;
}
static inline int64_t copy_bytes(const LowBit *cache) { return 2 * cache->width + 16; }

static inline uint8_t *run_at(const Pages *pages, int64_t block, int64_t head, int64_t offset) {
    return (uint8_t *)pages->data + block * pages->block_stride + head * pages->head_stride +
           offset / RUN * (2 * side_bytes(pages->low_bit) + sizeof(Trailers));
}

static inline Trailers *trailers_of(const LowBit *cache, const uint8_t *run) {
    return (Trailers *)(run + 2 * side_bytes(cache));
}

static inline uint8_t *copy_for(const LowBit *cache, int64_t head, uint32_t ticket) {
    return cache->copies +
           (head * cache->capacity + ticket / 2 % cache->capacity) * copy_bytes(cache);
}

typedef struct {
    int word, shift;
} Place;

/* Of one bit of the codes 4 * plane to 4 * plane + 3. At 3 bits, two planes fill the gaps. */
static inline Place place_of(int bits, int plane, int bit) {
    if (bits == 2)
        return (Place){plane / 4, plane % 4 * 2 + bit};
    if (bits == 3 && plane >= 6)
        return (Place){bit, plane % 2 * 4 + 3};
    return (Place){plane / 2, plane % 2 * 4 + bit};
}
