/* AVX2 with FMA and F16C: x86 since 2013. */
#ifdef __x86_64__
#include <immintrin.h>

#define ISA isa_avx2
#define LANES 8
#define TARGET __attribute__((target("avx2,fma,f16c")))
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

/* A whole block is summed in 16 bits, which saves a multiplication at every step. 16 products of
 * a nibble and a byte always fit. A codebook's sums may wrap on the way, but round_segment keeps
 * the total in range. */
INLINE ints dot(const words steps[STEPS], const Segment *segment, bool from_start) {
    __m256i sum = _mm256_set1_epi32(from_start ? segment->start : 0);
    UNROLL for (int step = 0; step < STEPS; step++) {
        __m256i values = _mm256_set1_epi32(four_bytes(segment->values + 4 * step));
        sum = _mm256_add_epi16(sum, _mm256_maddubs_epi16((__m256i)steps[step], values));
        __asm__("" : "+x"(sum)); /* a chain needs fewer registers than the compiler's tree */
    }
    return (ints)_mm256_madd_epi16(sum, _mm256_set1_epi16(1));
}

#include "loops.h"
#endif
