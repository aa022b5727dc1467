/* Any 64-bit little-endian CPU, in whatever 128-bit vectors the compiler has for it. */
#define ISA isa_portable
#define LANES 4
#define TARGET
#define SUMS_ARE_16_BIT true
#include "plain_shorts.h"

INLINE words widen_bytes(const void *from) {
    const uint8_t *bytes = from;
    return (words){bytes[0], bytes[1], bytes[2], bytes[3]};
}

INLINE words widen_shorts(const void *from) {
    uint16_t values[LANES];
    memcpy(values, from, sizeof values);
    return (words){values[0], values[1], values[2], values[3]};
}

INLINE floats widen_halves(const void *from) {
    ints halves = (ints)widen_shorts(from), size = halves & 0x7fff;
    ints normal = (size << 13) + (112 << 23), subnormal = (ints)(to_floats(size) * 0x1p-24f);
    ints result = blend(size < 0x400, subnormal, normal) | ((size >= 0x7c00) & 0x7f800000);
    return (floats)((words)result | (words)(halves & 0x8000) << 16);
}

INLINE void narrow_halves(void *to, floats values) {
    words size = (words)magnitude(values);
    ints normal = (ints)((size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13);
    ints subnormal = (ints)((words)((floats)size + 0.5f) - (126 << 23));
    ints result = blend((ints)size < 113 << 23, subnormal, normal);
    result = blend((ints)size >= 143 << 23, 0x7c00 | ((values != values) & 0x200), result);
    result |= (ints)((words)values >> 16 & 0x8000);
    uint16_t halves[LANES] = {result[0], result[1], result[2], result[3]};
    memcpy(to, halves, sizeof halves);
}

INLINE words repeat_table(const uint8_t table[16]) { return load_words(table); }

/* Not inlined: without a byte shuffle this is a loop, and its copies would fill the cache. */
__attribute__((noinline)) static words pick_bytes(words table, words nibbles) {
    uint8_t entries[16], bytes[16];
    memcpy(entries, &table, 16);
    memcpy(bytes, &nibbles, 16);
    for (int i = 0; i < 16; i++)
        bytes[i] = entries[bytes[i]];
    return load_words(bytes);
}

INLINE words look_up(words table, words nibbles) { return pick_bytes(table, nibbles); }

INLINE ints add_products(ints sums, words codes, ints values) {
    return (ints)((shorts)sums + byte_products((shorts)codes, (shorts)values));
}

INLINE ints total(ints sums) { return ((ints)((words)sums << 16) >> 16) + (sums >> 16); }

INLINE shorts high_products(shorts a, shorts b) {
    for (int at = 0; at < 2 * LANES; at++)
        a[at] = (uint32_t)a[at] * b[at] >> 16;
    return a;
}

INLINE ints add_short_products(ints sums, shorts levels, ints values) {
    ints even = ((ints)((words)levels << 16) >> 16) * ((ints)((words)values << 16) >> 16);
    return sums + even + ((ints)levels >> 16) * (values >> 16);
}

#include "loops.h"
