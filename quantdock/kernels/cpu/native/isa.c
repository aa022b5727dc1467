/* Choosing an instruction set at run time. */
#include "isa.h"

#if defined(HAS_NEON_PATH) && !defined(__ARM_FEATURE_DOTPROD)
#include <sys/auxv.h>
#endif

#ifdef HAS_AMX_PATH
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A process must ask for AMX's registers, and an old kernel or a container may refuse. */
static bool may_use_amx(void) {
    enum { TILES_AND_INT8 = 3 << 24, REQUEST_STATE = 0x1023, TILE_DATA = 18 };
    unsigned a, b, c, features;
    return __get_cpuid_count(7, 0, &a, &b, &c, &features) &&
           (features & TILES_AND_INT8) == TILES_AND_INT8 &&
           !syscall(SYS_arch_prctl, REQUEST_STATE, TILE_DATA);
}
#endif

enum { PORTABLE, AVX2, AVX512, NEON, AMX };

const Isa *isa = &isa_portable;

static const Isa *if_supported(int64_t wanted) {
#ifdef __x86_64__
    __builtin_cpu_init();
    /* Every CPU with AVX2 and FMA also has F16C. */
    if (wanted == AVX2 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return &isa_avx2;
    if (wanted == AVX512 && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512vnni"))
        return &isa_avx512;
#ifdef HAS_AMX_PATH
    if (wanted == AMX && if_supported(AVX512) && may_use_amx())
        return &isa_amx;
#endif
#elif defined(__ARM_FEATURE_DOTPROD) && defined(HAS_NEON_PATH)
    if (wanted == NEON)
        return &isa_neon;
#elif defined(HAS_NEON_PATH)
    if (wanted == NEON && getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
        return &isa_neon;
#endif
    return wanted == PORTABLE ? &isa_portable : NULL;
}

EXPORT Error qd_supports(const int64_t *wanted) {
    return if_supported(*wanted) ? NULL : "this CPU lacks that instruction set";
}

EXPORT Error qd_select(const int64_t *wanted) {
    TRY(qd_supports(wanted));
    isa = if_supported(*wanted);
    return NULL;
}
