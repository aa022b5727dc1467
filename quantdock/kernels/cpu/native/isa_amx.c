/* AVX-512, with AMX for batches: Sapphire Rapids and later. */
#include "isa.h"

#ifdef HAS_AMX_PATH
#define ISA isa_amx
#define USES_AMX
#include "avx512.h"
#include "loops.h"
#endif
