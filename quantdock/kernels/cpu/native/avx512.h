/* The operations of vector.h on AVX-512 with VNNI. */
#pragma once

#include <immintrin.h>

#define LANES 16
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c")))
#define MULTIPLY_ADD (floats)_mm512_fmadd_ps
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
