/* The tier for 64-bit Arm: its casts, and its table. */
#include "tensor/kernels/kernels.h"

#ifdef LK_BUILDS_NEON

#include "tensor/kernels/narrow_float.h"
#include "tensor/kernels/transpose.h"
#include "tensor/kernels/vector.h"

enum { GROUP = 8 };

LK_VECTOR_INLINE uint32x4_t shift_right(uint32x4_t value, uint32_t shift) {
    return vshlq_u32(value, vdupq_n_s32(-(int32_t)shift));
}

LK_VECTOR_INLINE uint32x4_t magnitude_of(uint32x4_t bits) {
    return vbicq_u32(bits, vdupq_n_u32(LK_F32_SIGN));
}

/* lk_narrow_bits for four values that are not NaN. */
LK_VECTOR_INLINE uint16x4_t narrow_four(uint32x4_t bits, lk_float_format format) {
    const uint32_t dropped = LK_F32_MANTISSA_BITS - format.mantissa_bits;
    const uint32_t rebias = LK_F32_BIAS - format.bias;
    uint32x4_t magnitude = magnitude_of(bits);
    uint32x4_t odd = vandq_u32(shift_right(magnitude, dropped), vdupq_n_u32(1));
    uint32x4_t raise = vdupq_n_u32((1U << (dropped - 1)) - 1 - (rebias << LK_F32_MANTISSA_BITS));
    uint32x4_t code = shift_right(vaddq_u32(vaddq_u32(magnitude, raise), odd), dropped);
    if (rebias != 0) {
        /* A subnormal's code counts units of the smallest one. */
        uint32_t per_unit = (format.bias + format.mantissa_bits - 1) << LK_F32_MANTISSA_BITS;
        float32x4_t units = vreinterpretq_f32_u32(vaddq_u32(magnitude, vdupq_n_u32(per_unit)));
        uint32x4_t is_small =
            vcltq_u32(magnitude, vdupq_n_u32((rebias + 1) << LK_F32_MANTISSA_BITS));
        code = vbslq_u32(is_small, vcvtnq_u32_f32(units), code);
    }
    uint32x4_t sign = shift_right(veorq_u32(bits, magnitude), 32 - 8 * format.bytes);
    return vmovn_u32(vorrq_u32(vminq_u32(code, vdupq_n_u32(format.overflow)), sign));
}

/* Narrows one group of values. Returns false, with nothing written, if it holds a NaN. */
LK_VECTOR_INLINE bool narrow_group(const char *src, char *dst, lk_narrow type) {
    const lk_float_format format = lk_format_of(type);
    uint32x4_t low = vreinterpretq_u32_u8(lk_load(src));
    uint32x4_t high = vreinterpretq_u32_u8(lk_load(src + LK_LANE));
    if (vmaxvq_u32(vmaxq_u32(magnitude_of(low), magnitude_of(high))) > LK_F32_INFINITY) {
        return false;
    }
    uint16x8_t codes = vcombine_u16(narrow_four(low, format), narrow_four(high, format));
    if (format.bytes == 2) {
        lk_store(dst, vreinterpretq_u8_u16(codes));
    } else {
        vst1_u8((uint8_t *)dst, vmovn_u16(codes));
    }
    return true;
}

LK_VECTOR_INLINE lk_vector widen_four(uint16x4_t codes, lk_narrow type) {
    if (type == LK_BFLOAT16) {
        return vreinterpretq_u8_u32(vshll_n_u16(codes, 16));
    }
    if (type == LK_FLOAT8_E4M3FN) {
        /* Moved into a float16's fields, e4m3fn reads as 1/256 of its value. */
        uint16x4_t halves = vshl_n_u16(vadd_u16(codes, vand_u16(codes, vdup_n_u16(0x80))), 7);
        return vreinterpretq_u8_f32(
            vmulq_n_f32(vcvt_f32_f16(vreinterpret_f16_u16(halves)), 256.0F));
    }
    uint16x4_t halves = type == LK_FLOAT8_E5M2 ? vshl_n_u16(codes, 8) : codes;
    return vreinterpretq_u8_f32(vcvt_f32_f16(vreinterpret_f16_u16(halves)));
}

LK_VECTOR_INLINE bool widen_group(const char *src, char *dst, lk_narrow type) {
    const lk_float_format format = lk_format_of(type);
    uint16x8_t codes = format.bytes == 2 ? vreinterpretq_u16_u8(lk_load(src))
                                         : vmovl_u8(vld1_u8((const uint8_t *)src));
    uint16_t largest = vmaxvq_u16(vandq_u16(codes, vdupq_n_u16(format.bytes == 2 ? 0x7FFF : 0x7F)));
    if (type != LK_BFLOAT16 && (largest > format.overflow || largest == format.nan)) {
        return false;
    }
    lk_store(dst, widen_four(vget_low_u16(codes), type));
    lk_store(dst + LK_LANE, widen_four(vget_high_u16(codes), type));
    return true;
}

#include "tensor/kernels/cast_loops.h"

const lk_kernels lk_neon_kernels = {
    .transpose = LK_TRANSPOSE_TABLE,
    .transpose_staged = LK_STAGED_TABLE,
    .transpose_direct = LK_DIRECT_TABLE,
    .narrow = LK_CAST_TABLE(narrow),
    .widen = LK_CAST_TABLE(widen),
};

#endif
