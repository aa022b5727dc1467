/* AVX-512 with VNNI: Cascade Lake, Zen 4 and later. */
#ifdef __x86_64__
#define ISA isa_avx512
#include "avx512.h"
#include "loops.h"
#endif
