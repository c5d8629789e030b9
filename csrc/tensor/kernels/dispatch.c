#include <string.h>

#include "tensor/kernels/kernels.h"

bool lk_tier_find(const char *name, lk_tier *tier, lk_status *status) {
    for (int index = LK_TIER_COUNT - 1; index >= 0; index--) {
        *tier = (lk_tier)index;
        bool wanted = !name || !*name || strcmp(name, lk_tier_name(*tier)) == 0;
        if (wanted && lk_tier_runs_here(*tier)) {
            return true;
        }
    }
    return LK_FAIL(status, LK_INVALID,
                   "'%.40s' is not an instruction set that runs here; 'portable' always does",
                   name);
}

const lk_kernels *lk_tier_kernels(lk_tier tier) {
    static const lk_kernels *const tables[LK_TIER_COUNT] = {
        [LK_TIER_PORTABLE] = &lk_portable_kernels,
#ifdef LK_BUILDS_NEON
        [LK_TIER_NEON] = &lk_neon_kernels,
#endif
#ifdef LK_BUILDS_AVX2
        [LK_TIER_AVX2] = &lk_avx2_kernels,
#endif
    };
    return tables[tier];
}
