#include "core/cpu.h"

#ifdef LK_BUILDS_AVX2
#include <cpuid.h>

static bool has_avx2_and_f16c(void) {
    /* Older compilers do not know "f16c" by name. */
    unsigned eax = 0;
    unsigned ebx = 0;
    unsigned ecx = 0;
    unsigned edx = 0;
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) &&
           (ecx & bit_F16C);
}
#endif

const char *lk_tier_name(lk_tier tier) {
    static const char *const names[LK_TIER_COUNT] = {
        [LK_TIER_PORTABLE] = "portable",
        [LK_TIER_NEON] = "neon",
        [LK_TIER_AVX2] = "avx2",
    };
    return names[tier];
}

bool lk_tier_runs_here(lk_tier tier) {
    switch (tier) {
#ifdef LK_BUILDS_AVX2
    case LK_TIER_AVX2:
        return has_avx2_and_f16c();
#endif
#ifdef LK_BUILDS_NEON
    case LK_TIER_NEON:
#endif
    case LK_TIER_PORTABLE:
        return true;
    default:
        return false;
    }
}
