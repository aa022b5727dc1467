/* AVX2 with FMA and F16C: x86 since 2013. */
#ifdef __x86_64__
#include <immintrin.h>

#define ISA isa_avx2
#define LANES 8
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define MULTIPLY_ADD (floats)_mm256_fmadd_ps
#define SUBTRACT_PRODUCT (floats)_mm256_fnmadd_ps /* negating first costs a batch 4% */
#define FINISH(value) __asm__ volatile("" : "+x"(value))
#define SUMS_ARE_16_BIT true
#include "vector.h"

INLINE words widen_bytes(const void *from) {
    return (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from));
}

INLINE words widen_shorts(const void *from) {
    return (words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
}

INLINE floats widen_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }

INLINE void narrow_halves(void *to, floats values) {
    _mm_storeu_si128(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE words repeat_table(const uint8_t table[16]) {
    return (words)_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
}

INLINE words look_up(words table, words nibbles) {
    return (words)_mm256_shuffle_epi8((__m256i)table, (__m256i)nibbles);
}

INLINE ints add_products(ints sums, words codes, ints values) {
    __m256i result =
        _mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16((__m256i)codes, (__m256i)values));
    __asm__("" : "+x"(result)); /* a chain needs fewer registers than the compiler's tree */
    return (ints)result;
}

INLINE ints total(ints sums) {
    return (ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
}

INLINE ints add_short_products(ints sums, shorts levels, ints values) {
    sums += (ints)_mm256_madd_epi16((__m256i)levels, (__m256i)values);
    __asm__("" : "+x"(sums));
    return sums;
}

INLINE shorts byte_products(shorts bytes, shorts factors) {
    return (shorts)_mm256_maddubs_epi16((__m256i)bytes, (__m256i)factors);
}

INLINE shorts high_products(shorts a, shorts b) {
    return (shorts)_mm256_mulhi_epu16((__m256i)a, (__m256i)b);
}

INLINE shorts shift_pairs(shorts high, int left, shorts low, int right) {
    return (shorts)(_mm256_sll_epi16((__m256i)high, _mm_cvtsi32_si128(left)) |
                    _mm256_srl_epi16((__m256i)low, _mm_cvtsi32_si128(right)));
}

INLINE shorts join_bytes(shorts upper, shorts lower) {
    return (shorts)_mm256_blendv_epi8((__m256i)upper, (__m256i)lower, _mm256_set1_epi16(0xff));
}

INLINE shorts with_signs(shorts bytes, shorts signs) {
    return (shorts)_mm256_sign_epi8((__m256i)bytes, (__m256i)(signs | 0x0101));
}

#include "loops.h"
#endif
