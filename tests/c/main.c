/* Runs every test on the tier that is named, or on each one that this processor runs. */
#include "check.h"

int main(int argc, char **argv) {
    void (*const tests[])(const lk_kernels *) = {
        test_planes,       test_taps,        test_distant_columns, test_shared_boxes,
        test_random_views, test_view_limits, test_widening,        test_narrowing,
        test_cast_tails,   test_packing,     test_writer,          test_onnx_scan,
    };
    size_t passed = 0;
    for (lk_tier tier = 0; tier < LK_TIER_COUNT; tier++) {
        if (lk_tier_runs_here(tier) && (argc < 2 || strcmp(argv[1], lk_tier_name(tier)) == 0)) {
            printf("testing the %s tier\n", lk_tier_name(tier));
            for (size_t index = 0; index < LK_COUNT_OF(tests); index++, passed++) {
                tests[index](lk_tier_kernels(tier));
            }
        }
    }
    CHECK(passed > 0, "that tier does not run here");
    printf("%zu passed, 0 failed\n", passed);
    return 0;
}
