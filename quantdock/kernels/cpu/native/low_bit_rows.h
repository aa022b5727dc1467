/* From keys and values to a low-bit cache's rows, and back. */
#pragma once

#include "attention.h"
#include "low_bit.h"

typedef struct {
    const uint16_t *matrices;
    const float *means, *anchors, *gains; /* the first two are [2, width] */
    int64_t width;
} HeadMaps;

INLINE HeadMaps maps_of(const LowBit *cache, int64_t head) {
    int64_t width = cache->width;
    const float *offsets = cache->offsets + head * (4 * width + 8);
    return (HeadMaps){cache->matrices + head * MATRICES * width * width, offsets,
                      offsets + 2 * width, offsets + 4 * width, width};
}

INLINE float dot(const float *a, const float *b, int64_t width) {
    floats sums = {0};
    for (int64_t at = 0; at < width; at += LANES)
        sums += load(a, at, FLOAT32) * load(b, at, FLOAT32);
    return sum_lanes(sums);
}

INLINE float largest_magnitude(const float *x, int64_t width) {
    ints peaks = (ints)splat(1e-30f);
    for (int64_t at = 0; at < width; at += LANES)
        peaks = larger(peaks, (ints)magnitude(load(x, at, FLOAT32)));
    for (int level = 0; level < __builtin_ctz(LANES); level++)
        peaks = larger(peaks, (ints)swap_lanes((floats)peaks, 1 << level));
    return ((floats)peaks)[0];
}

/* `count` vectors, each `width` apart, through one of the head's matrices. */
INLINE void map_vectors(const HeadMaps *maps, int which, int count, const float *from, float *to) {
    int64_t width = maps->width;
    const uint16_t *matrix = maps->matrices + which * width * width;
    for (int64_t row = 0; row < width; row += 2) {
        floats sums[2][QUAD] = {0};
        for (int64_t at = 0; at < width; at += LANES) {
            UNROLL
            for (int i = 0; i < 2 * count; i++)
                sums[i / count][i % count] +=
                    load(matrix, (row + i / count) * width + at, FLOAT16) *
                    load(from, i % count * width + at, FLOAT32);
        }
        UNROLL
        for (int i = 0; i < 2 * count; i++)
            to[i % count * width + row + i / count] =
                sum_lanes(sums[i / count][i % count]) * maps->gains[which];
    }
}

INLINE floats nearest_whole(floats x) { return x + 0x1.8p23f - 0x1.8p23f; }

/* Codes less their centre. */
INLINE void round_to_levels(const float *x, float step, int bits, int64_t width, float *levels) {
    float top = (1 << bits) - 1;
    for (int64_t at = 0; at < width; at += LANES) {
        floats codes = load(x, at, FLOAT32) * (1 / step) + top / 2;
        codes = choose(codes > 0, choose(codes < top, codes, splat(top)), splat(0));
        store(levels, at, FLOAT32, nearest_whole(codes) - top / 2);
    }
}

/* As round_vectors in quantdock/cache/rows.py. Gives the scale. */
INLINE float round_vector(const float *x, int bits, int64_t width, float *levels) {
    static const float steps[] = {[2] = 0.9957f, 0.586f, 0.3352f};
    float energy = dot(x, x, width) + 1e-30f, usual = steps[bits] * sqrtf(energy / width);
    float best = -1, best_step = usual;
    for (int i = 0; i < 4; i++) {
        float step = usual * (0.85f + 0.1f * i);
        round_to_levels(x, step, bits, width, levels);
        float product = dot(levels, x, width),
              explained = product * product / dot(levels, levels, width);
        if (explained > best)
            best = explained, best_step = step;
    }
    round_to_levels(x, best_step, bits, width, levels);
    return energy / (dot(levels, x, width) + 1e-15f);
}

INLINE uint16_t signed_scale(float scale, bool anchored) {
    uint16_t halves[LANES];
    narrow_halves(halves, splat(MIN(fabsf(scale), 4000)));
    return halves[0] | anchored << 15;
}

/* Where a token's code for a column lies: its byte in the unit's first word, and its plane. */
typedef struct {
    int64_t byte;
    int plane;
} Code;

INLINE Code code_of(const LowBit *cache, int side, int token, int column) {
    int unit = side == KEYS ? token / TILE * (cache->width / RUN) + column / RUN : column / TILE;
    int summed = side == KEYS ? column % RUN : token, lane = (side == KEYS ? token : column) % TILE;
    return (Code){side * side_bytes(cache) + (unit * cache->bits * TILE + lane) * 4 + summed % 4,
                  summed / 4};
}

INLINE void store_codes(const LowBit *cache, uint8_t *run, int side, int token,
                        const float *levels) {
    int bits = cache->bits;
    for (int column = 0; column < cache->width; column++) {
        Code code = code_of(cache, side, token, column);
        int value = levels[column] + ((1 << bits) - 1) / 2.0f;
        int at_once = bits == 3 && code.plane >= 6 ? 1 : bits, mask = (1 << at_once) - 1;
        for (int bit = 0; bit < bits; bit += at_once) {
            Place place = place_of(bits, code.plane, bit);
            uint8_t *byte = run + code.byte + place.word * TILE * 4;
            *byte = (*byte & ~(mask << place.shift)) | (value >> bit & mask) << place.shift;
        }
    }
}

INLINE void write_row(const LowBitStep *step, int64_t token, int64_t head) {
    const CacheWrite *write = step->write;
    const Pages *pages = &write->pages;
    const LowBit *cache = pages->low_bit;
    int64_t width = cache->width, slot = write->slots.data[token], place = slot % RUN;
    HeadMaps maps = maps_of(cache, head);
    uint8_t *run =
        slot < 0 ? NULL : run_at(pages, slot / pages->block_size, head, slot % pages->block_size);
    uint8_t *fresh = step->fresh + (token * pages->heads + head) * copy_bytes(cache);
    Trailer *own = (Trailer *)(fresh + 2 * width), *tag = own + 1;
    for (int side = KEYS; side <= VALUES; side++) {
        const Rows *from = side == KEYS ? &write->keys : &write->values;
        const float *anchor = maps.anchors + side * width;
        float raw[MAX_WIDTH] = {0}, x[MAX_WIDTH], levels[MAX_WIDTH];
        convert(raw, FLOAT32, element(from, token, head * pages->head_size), from->type,
                pages->head_size);
        for (int64_t i = 0; i < width; i++)
            raw[i] -= maps.means[side * width + i];
        map_vectors(&maps, side, 1, raw, x);
        bool anchored = 2 * dot(x, anchor, width) > dot(anchor, anchor, width);
        for (int64_t i = 0; anchored && i < width; i++)
            x[i] -= anchor[i];
        tag->scales[side] = signed_scale(round_vector(x, cache->bits, width, levels), anchored);
        if (run) {
            store_codes(cache, run, side, place, levels);
            trailers_of(cache, run)->scales[side][place] = tag->scales[side];
        }
        float fine_step = largest_magnitude(x, width) / 127.5f;
        round_to_levels(x, fine_step, 8, width, levels);
        for (int64_t i = 0; i < width; i++)
            fresh[side * width + i] = (int)(levels[i] + 127.5f);
        own->scales[side] = signed_scale(fine_step, anchored);
    }
    own->ticket = tag->ticket = step->tickets[token * pages->heads + head];
    if (run)
        trailers_of(cache, run)->tickets[place] = tag->ticket;
    if (tag->ticket)
        memcpy(copy_for(cache, head, tag->ticket), fresh, copy_bytes(cache));
}

/* An item is a head's token. Tokens of one run share bytes, so the first of them writes them all.
 */
TARGET static void write_low_bit(void *context, int64_t first, int64_t stop) {
    const LowBitStep *step = context;
    const int64_t *slots = step->write->slots.data, tokens = step->write->keys.count;
    for (int64_t item = first; item < stop; item++) {
        int64_t token = item % tokens, run = slots[token] >> 5;
        if (token && slots[token - 1] >> 5 == run)
            continue;
        for (; token < tokens && slots[token] >> 5 == run; token++)
            write_row(step, token, item / tokens);
    }
}

INLINE float widen_scale(uint16_t scale) {
    uint16_t halves[LANES] = {scale & 0x7fff};
    return widen_halves(halves)[0];
}

/* A position's mapped key and value, [2, width]: from `copy` if there is one, or else its row. */
INLINE void read_row(const LowBit *cache, const HeadMaps *maps, const uint8_t *run, int token,
                     const uint8_t *copy, float *to) {
    int64_t width = cache->width, bits = cache->bits;
    for (int side = KEYS; side <= VALUES; side++, to += width) {
        uint16_t scale = copy ? ((const Trailer *)(copy + 2 * width))->scales[side]
                              : trailers_of(cache, run)->scales[side][token];
        for (int column = 0; !copy && column < width; column++) {
            Code code = code_of(cache, side, token, column);
            int value = 0;
            for (int bit = 0; bit < bits; bit++) {
                Place place = place_of(bits, code.plane, bit);
                value |= (run[code.byte + place.word * TILE * 4] >> place.shift & 1) << bit;
            }
            to[column] = value - ((1 << bits) - 1) / 2.0f;
        }
        float step = widen_scale(scale), anchored = scale >> 15;
        for (int64_t at = 0; at < width; at += LANES) {
            floats levels = copy ? to_floats((ints)widen_bytes(copy + side * width + at)) - 127.5f
                                 : load(to, at, FLOAT32);
            store(to, at, FLOAT32,
                  levels * step + anchored * load(maps->anchors, side * width + at, FLOAT32));
        }
    }
}
