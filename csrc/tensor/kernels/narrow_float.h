/* Conversions of one value between float32 and the narrow floats, on bit patterns alone, so that
 * no floating-point mode can change them. The results are ml_dtypes's, and NumPy's for float16. */
#ifndef LK_TENSOR_KERNELS_NARROW_FLOAT_H
#define LK_TENSOR_KERNELS_NARROW_FLOAT_H

#include <stdint.h>

#include "tensor/kernels/kernels.h"

#define LK_F32_SIGN 0x80000000U
#define LK_F32_INFINITY 0x7F800000U
#define LK_F32_QUIET_NAN 0x7FC00000U
#define LK_F32_MANTISSA_BITS 23U
#define LK_F32_BIAS 127U

typedef struct {
    uint32_t bytes;
    uint32_t mantissa_bits;
    uint32_t bias;
    uint32_t overflow; /* the code above the largest finite one: infinity, or else NaN */
    uint32_t nan;
} lk_float_format;

LK_ALWAYS_INLINE lk_float_format lk_format_of(lk_narrow type) {
    static const lk_float_format formats[LK_NARROW_COUNT] = {
        [LK_BFLOAT16] = {2, 7, 127, 0x7F80, 0x7FC0},
        [LK_FLOAT16] = {2, 10, 15, 0x7C00, 0x7E00},
        [LK_FLOAT8_E4M3FN] = {1, 3, 7, 0x7F, 0x7F},
        [LK_FLOAT8_E5M2] = {1, 2, 15, 0x7C, 0x7E},
    };
    return formats[type];
}

/* value / 2^shift, to nearest and ties to even. 0 < shift < 32. */
LK_ALWAYS_INLINE uint32_t lk_shift_to_nearest(uint32_t value, uint32_t shift) {
    return (value + (1U << (shift - 1)) - 1 + ((value >> shift) & 1)) >> shift;
}

LK_ALWAYS_INLINE uint32_t lk_narrow_bits(uint32_t bits, lk_narrow type) {
    const lk_float_format format = lk_format_of(type);
    const uint32_t dropped = LK_F32_MANTISSA_BITS - format.mantissa_bits;
    const uint32_t rebias = LK_F32_BIAS - format.bias;
    const uint32_t sign = (bits & LK_F32_SIGN) >> (32 - 8 * format.bytes);
    const uint32_t magnitude = bits & ~LK_F32_SIGN;
    const uint32_t exponent = magnitude >> LK_F32_MANTISSA_BITS;
    const uint32_t mantissa = magnitude & ~LK_F32_INFINITY;
    if (magnitude > LK_F32_INFINITY) {
        if (type != LK_FLOAT16) {
            return sign | format.nan;
        }
        /* NumPy keeps the top of the payload, signalling or not. */
        uint32_t payload = mantissa >> dropped;
        return sign | format.overflow | (payload ? payload : 1);
    }
    if (exponent > rebias || rebias == 0) {
        uint32_t code = lk_shift_to_nearest(magnitude - (rebias << LK_F32_MANTISSA_BITS), dropped);
        return sign | (code < format.overflow ? code : format.overflow);
    }
    uint32_t shift = dropped + 1 + rebias - exponent;
    uint32_t significand = mantissa | (1U << LK_F32_MANTISSA_BITS);
    return sign | (shift < 32 ? lk_shift_to_nearest(significand, shift) : 0);
}

LK_ALWAYS_INLINE uint32_t lk_widen_bits(uint32_t code, lk_narrow type) {
    if (type == LK_BFLOAT16) {
        return code << 16;
    }
    const lk_float_format format = lk_format_of(type);
    const uint32_t dropped = LK_F32_MANTISSA_BITS - format.mantissa_bits;
    const uint32_t sign = (code << (32 - 8 * format.bytes)) & LK_F32_SIGN;
    uint32_t magnitude = code & ((1U << (8 * format.bytes - 1)) - 1);
    if (magnitude >= format.overflow) {
        if (type == LK_FLOAT16) {
            return sign | LK_F32_INFINITY | (magnitude << dropped);
        }
        bool infinite = magnitude == format.overflow && format.overflow != format.nan;
        return sign | (infinite ? LK_F32_INFINITY : LK_F32_QUIET_NAN);
    }
    if (magnitude == 0) {
        return sign;
    }
    uint32_t rebias = LK_F32_BIAS - format.bias;
    for (; magnitude >> format.mantissa_bits == 0; magnitude <<= 1) {
        rebias--;
    }
    return sign | ((magnitude << dropped) + (rebias << LK_F32_MANTISSA_BITS));
}

/* For a tier's file, which defines LK_CAST_CODE (its function attributes), and narrow(src, dst,
 * count, type) and widen(...) inline: a function for each type and direction, and their tables. */
#define LK_DEFINE_CAST(direction, type)                                                            \
    LK_CAST_CODE static void direction##_##type(const char *src, char *dst, size_t count) {        \
        direction(src, dst, count, type);                                                          \
    }

#define LK_DEFINE_CASTS(direction)                                                                 \
    LK_DEFINE_CAST(direction, LK_BFLOAT16)                                                         \
    LK_DEFINE_CAST(direction, LK_FLOAT16)                                                          \
    LK_DEFINE_CAST(direction, LK_FLOAT8_E4M3FN)                                                    \
    LK_DEFINE_CAST(direction, LK_FLOAT8_E5M2)

#define LK_CAST_TABLE(direction)                                                                   \
    {direction##_LK_BFLOAT16, direction##_LK_FLOAT16, direction##_LK_FLOAT8_E4M3FN,                \
     direction##_LK_FLOAT8_E5M2}

#endif
