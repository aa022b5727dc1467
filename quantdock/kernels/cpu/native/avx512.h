/* The operations of vector.h on AVX-512 with VNNI. */
#pragma once

#include <immintrin.h>

#define LANES 16
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c")))
#define MULTIPLY_ADD (floats)_mm512_fmadd_ps
#define FINISH(value) __asm__ volatile("" : "+v"(value))
#define SUMS_ARE_16_BIT false
#include "vector.h"

INLINE words widen_bytes(const void *from) {
    return (words)_mm512_cvtepu8_epi32(_mm_loadu_si128(from));
}

INLINE words widen_shorts(const void *from) {
    return (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from));
}

INLINE floats widen_halves(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }

INLINE void narrow_halves(void *to, floats values) {
    _mm256_storeu_si256(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE words repeat_table(const uint8_t table[16]) {
    return (words)_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table));
}

INLINE words look_up(words table, words nibbles) {
    return (words)_mm512_shuffle_epi8((__m512i)table, (__m512i)nibbles);
}

INLINE ints add_products(ints sums, words codes, ints values) {
    return (ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)values);
}

INLINE ints total(ints sums) { return sums; }

INLINE ints add_short_products(ints sums, shorts levels, ints values) {
    return (ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)levels, (__m512i)values);
}

INLINE shorts byte_products(shorts bytes, shorts factors) {
    return (shorts)_mm512_maddubs_epi16((__m512i)bytes, (__m512i)factors);
}

INLINE shorts high_products(shorts a, shorts b) {
    return (shorts)_mm512_mulhi_epu16((__m512i)a, (__m512i)b);
}

INLINE shorts shift_pairs(shorts high, int left, shorts low, int right) {
    return (shorts)(_mm512_sllv_epi16((__m512i)high, _mm512_set1_epi16(left)) |
                    _mm512_srlv_epi16((__m512i)low, _mm512_set1_epi16(right)));
}

INLINE shorts join_bytes(shorts upper, shorts lower) {
    return (shorts)_mm512_mask_blend_epi8(0x5555555555555555, (__m512i)upper, (__m512i)lower);
}

INLINE shorts with_signs(shorts bytes, shorts signs) {
    __mmask64 negative = _mm512_movepi8_mask((__m512i)signs);
    return (shorts)_mm512_mask_sub_epi8((__m512i)bytes, negative, (__m512i){0}, (__m512i)bytes);
}
