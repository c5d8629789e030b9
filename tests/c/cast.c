/* The oracle computes each code's value from its fields, and rounds by comparing with midpoints. */
#include "check.h"

#include <math.h>

typedef struct {
    size_t bytes;
    int mantissa_bits;
    int bias;
    uint32_t largest; /* finite code */
    bool has_infinity;
    uint32_t nan;
} format;

static const format FORMATS[LK_NARROW_COUNT] = {
    [LK_BFLOAT16] = {2, 7, 127, 0x7F7F, true, 0x7FC0},
    [LK_FLOAT16] = {2, 10, 15, 0x7BFF, true, 0x7E00},
    [LK_FLOAT8_E4M3FN] = {1, 3, 7, 0x7E, false, 0x7F},
    [LK_FLOAT8_E5M2] = {1, 2, 15, 0x7B, true, 0x7E},
};

static double value_of(uint32_t code, const format *type) {
    const uint32_t unit = 1U << type->mantissa_bits;
    const int exponent = (int)(code / unit);
    return ldexp(code % unit + (exponent ? unit : 0),
                 (exponent ? exponent : 1) - type->bias - type->mantissa_bits);
}

static uint32_t bits_of(double value) {
    const float single = (float)value;
    uint32_t bits;
    memcpy(&bits, &single, 4);
    return bits;
}

static uint32_t widened(uint32_t code, lk_narrow which) {
    const format *type = &FORMATS[which];
    const uint32_t top = 1U << (8 * type->bytes - 1);
    const uint32_t sign = code & top ? 0x80000000U : 0;
    code &= ~top;
    if (code <= type->largest) {
        return sign | bits_of(value_of(code, type));
    }
    if (type->bytes == 1 && (code > type->largest + 1 || !type->has_infinity)) {
        return sign | 0x7FC00000U;
    }
    return sign | 0x7F800000U | (code - type->largest - 1) << (23 - type->mantissa_bits);
}

void test_widening(const lk_kernels *kernels) {
    enum { COPIES = 32 };
    for (lk_narrow which = 0; which < LK_NARROW_COUNT; which++) {
        const size_t bytes = FORMATS[which].bytes;
        /* A whole vector of each code, since one NaN would send its neighbours the scalar way. */
        for (uint32_t code = 0; code < 1U << (8 * bytes); code++) {
            uint16_t codes[COPIES];
            uint32_t results[COPIES];
            for (size_t index = 0; index < COPIES; index++) {
                codes[index] = (uint16_t)(bytes == 2 ? code : code * 0x101);
            }
            kernels->widen[which]((const char *)codes, (char *)results, COPIES);
            CHECK(results[code % COPIES] == widened(code, which), "type %d, code %#x", which, code);
        }
    }
}

static void check_narrowing(const lk_kernels *kernels, lk_narrow which, const uint32_t inputs[4],
                            const uint32_t expected[4]) {
    enum { COPIES = 32 };
    const size_t bytes = FORMATS[which].bytes;
    uint32_t values[COPIES];
    uint8_t results[2 * COPIES];
    for (uint32_t index = 0; index < COPIES; index++) {
        values[index] = inputs[index % 4] | (index / 4 % 2) << 31;
    }
    kernels->narrow[which]((const char *)values, (char *)results, COPIES);
    for (uint32_t index = 0; index < COPIES; index++) {
        const uint32_t code =
            bytes == 1 ? results[index] : results[2 * index] | results[2 * index + 1] << 8;
        CHECK(code == (expected[index % 4] | (index / 4 % 2) << (8 * bytes - 1)),
              "type %d, %#x gave %#x", which, values[index], code);
    }
}

void test_narrowing(const lk_kernels *kernels) {
    for (lk_narrow which = 0; which < LK_NARROW_COUNT; which++) {
        const format *type = &FORMATS[which];
        for (uint32_t code = 0; code <= type->largest; code++) {
            const uint32_t middle = bits_of((value_of(code, type) + value_of(code + 1, type)) / 2);
            check_narrowing(
                kernels, which,
                (uint32_t[]){bits_of(value_of(code, type)), middle - 1, middle, middle + 1},
                (uint32_t[]){code, code, code + code % 2, code + 1});
        }
        const uint32_t over = type->largest + 1;
        check_narrowing(kernels, which, (uint32_t[]){1, 0x7FFF, 0x7F7FFFFF, 0x7F800000},
                        (uint32_t[]){0, 0, over, over});
        const uint32_t nan = type->nan;
        check_narrowing(kernels, which,
                        (uint32_t[]){0x7F800001, 0x7FA00000, 0x7FC00000, 0x7FFFFFFF},
                        which == LK_FLOAT16 ? (uint32_t[]){0x7C01, 0x7D00, 0x7E00, 0x7FFF}
                                            : (uint32_t[]){nan, nan, nan, nan});
    }
}

static void check_run(lk_cast_kernel kernel, size_t from, size_t to, size_t count) {
    const size_t skew = random_below(8);
    char *src = random_bytes(skew + count * from);
    char *dst = random_bytes(skew + count * to);
    kernel(src + skew, dst + skew, count);
    for (size_t index = 0; index < count; index++) {
        char alone[4];
        kernel(src + skew + index * from, alone, 1);
        CHECK(memcmp(alone, dst + skew + index * to, to) == 0, "item %zu of %zu", index, count);
    }
    free(src);
    free(dst);
}

/* Any length at any address gives what the values give one by one. */
void test_cast_tails(const lk_kernels *kernels) {
    for (lk_narrow which = 0; which < LK_NARROW_COUNT; which++) {
        for (size_t count = 0; count < 200; count++) {
            check_run(kernels->narrow[which], 4, FORMATS[which].bytes, count);
            check_run(kernels->widen[which], FORMATS[which].bytes, 4, count);
        }
    }
}
