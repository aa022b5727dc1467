/* NEON with the dot-product extension: Graviton 2, Apple M1 and later. */
#include "isa.h"

#ifdef HAS_NEON_PATH
#include <arm_neon.h>

#define ISA isa_neon
#define LANES 4
#ifdef __ARM_FEATURE_DOTPROD
#define TARGET
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#endif
#define SUMS_ARE_16_BIT false
#include "plain_shorts.h"

INLINE words widen_bytes(const void *from) {
    uint8x8_t bytes = vreinterpret_u8_s32(vdup_n_s32(four_bytes(from)));
    return (words)vmovl_u16(vget_low_u16(vmovl_u8(bytes)));
}

INLINE words widen_shorts(const void *from) { return (words)vmovl_u16(vld1_u16(from)); }

INLINE floats widen_halves(const void *from) {
    return (floats)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

INLINE void narrow_halves(void *to, floats values) {
    vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)values)));
}

INLINE words repeat_table(const uint8_t table[16]) { return load_words(table); }

INLINE words look_up(words table, words nibbles) {
    return (words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)nibbles);
}

/* Decoded codes are below 64, so they are the same as signed bytes. */
INLINE ints add_products(ints sums, words codes, ints values) {
    return (ints)vdotq_s32((int32x4_t)sums, (int8x16_t)codes, (int8x16_t)values);
}

INLINE ints total(ints sums) { return sums; }

INLINE ints add_short_products(ints sums, shorts levels, ints values) {
    int16x8_t a = (int16x8_t)levels, b = (int16x8_t)values;
    int32x4_t first = vmull_s16(vget_low_s16(a), vget_low_s16(b));
    return sums + (ints)vpaddq_s32(first, vmull_high_s16(a, b));
}

INLINE shorts high_products(shorts a, shorts b) {
    uint32x4_t first = vmull_u16(vget_low_u16((uint16x8_t)a), vget_low_u16((uint16x8_t)b));
    uint32x4_t second = vmull_high_u16((uint16x8_t)a, (uint16x8_t)b);
    return (shorts)vuzp2q_u16((uint16x8_t)first, (uint16x8_t)second);
}

#include "loops.h"
#endif
