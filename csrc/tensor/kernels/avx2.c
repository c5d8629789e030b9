/* The tier for x86-64 with AVX2 and F16C: its casts, and its table. */
#include "tensor/kernels/kernels.h"

#ifdef LK_BUILDS_AVX2

#include "tensor/kernels/narrow_float.h"
#include "tensor/kernels/transpose.h"
#include "tensor/kernels/vector.h"

enum { GROUP = 32, TO_NEAREST = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC };

LK_VECTOR_INLINE __m256i splat(uint32_t value) { return _mm256_set1_epi32((int)value); }

LK_VECTOR_INLINE __m256i magnitude_of(__m256i bits) {
    return _mm256_and_si256(bits, splat(~LK_F32_SIGN));
}

LK_VECTOR_INLINE __m256i shift_to_nearest(__m256i value, uint32_t shift, uint32_t less) {
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(value, (int)shift), splat(1));
    __m256i raised = _mm256_add_epi32(value, splat((1U << (shift - 1)) - 1 - less));
    return _mm256_srli_epi32(_mm256_add_epi32(raised, odd), (int)shift);
}

/* Rounds float32 magnitudes to float8 codes, without a sign, and not yet limited to the format's
 * range. */
LK_VECTOR_INLINE __m256i float8_magnitude(__m256i magnitude, lk_float_format format) {
    const uint32_t rebias = LK_F32_BIAS - format.bias;
    __m256i normal = shift_to_nearest(magnitude, LK_F32_MANTISSA_BITS - format.mantissa_bits,
                                      rebias << LK_F32_MANTISSA_BITS);
    /* A subnormal's code counts units of the smallest one. */
    __m256i per_unit = splat((format.bias + format.mantissa_bits - 1) << LK_F32_MANTISSA_BITS);
    __m256 units = _mm256_castsi256_ps(_mm256_add_epi32(magnitude, per_unit));
    __m256i subnormal = _mm256_cvttps_epi32(_mm256_round_ps(units, TO_NEAREST));
    __m256i is_small = _mm256_cmpgt_epi32(splat((rebias + 1) << LK_F32_MANTISSA_BITS), magnitude);
    return _mm256_blendv_epi8(normal, subnormal, is_small);
}

/* The packs work lane by lane, so the result is put back in order. */
LK_VECTOR_INLINE void store_float8(char *dst, const __m256i bits[4], lk_float_format format) {
    __m256i codes[4];
    LK_UNROLL
    for (size_t index = 0; index < 4; index++) {
        codes[index] = float8_magnitude(magnitude_of(bits[index]), format);
    }
    __m256i packed = _mm256_packus_epi16(_mm256_packs_epi32(codes[0], codes[1]),
                                         _mm256_packs_epi32(codes[2], codes[3]));
    __m256i signs = _mm256_packs_epi16(_mm256_packs_epi32(bits[0], bits[1]),
                                       _mm256_packs_epi32(bits[2], bits[3]));
    packed = _mm256_or_si256(_mm256_min_epu8(packed, _mm256_set1_epi8((char)format.overflow)),
                             _mm256_and_si256(signs, _mm256_set1_epi8(INT8_MIN)));
    lk_store(dst, _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

LK_VECTOR_INLINE __m256i narrow_to_16_bits(__m256i low, __m256i high, lk_narrow type) {
    if (type == LK_FLOAT16) {
        return _mm256_setr_m128i(_mm256_cvtps_ph(_mm256_castsi256_ps(low), TO_NEAREST),
                                 _mm256_cvtps_ph(_mm256_castsi256_ps(high), TO_NEAREST));
    }
    __m256i packed =
        _mm256_packus_epi32(shift_to_nearest(low, 16, 0), shift_to_nearest(high, 16, 0));
    return _mm256_permute4x64_epi64(packed, _MM_SHUFFLE(3, 1, 2, 0));
}

/* Narrows one group of values. Returns false, with nothing written, if it holds a NaN. */
LK_VECTOR_INLINE bool narrow_group(const char *src, char *dst, lk_narrow type) {
    __m256i bits[4];
    __m256i largest = _mm256_setzero_si256();
    LK_UNROLL
    for (size_t index = 0; index < 4; index++) {
        bits[index] = lk_load(src + index * sizeof(__m256i));
        largest = _mm256_max_epi32(largest, magnitude_of(bits[index]));
    }
    if (_mm256_movemask_epi8(_mm256_cmpgt_epi32(largest, splat(LK_F32_INFINITY)))) {
        return false;
    }
    if (lk_format_of(type).bytes == 1) {
        store_float8(dst, bits, lk_format_of(type));
    } else {
        lk_store(dst, narrow_to_16_bits(bits[0], bits[1], type));
        lk_store(dst + sizeof(__m256i), narrow_to_16_bits(bits[2], bits[3], type));
    }
    return true;
}

LK_VECTOR_INLINE __m256i widen_eight(const char *src, lk_narrow type) {
    if (lk_format_of(type).bytes == 2) {
        __m128i codes = _mm_loadu_si128((const __m128i *)src);
        return type == LK_BFLOAT16 ? _mm256_slli_epi32(_mm256_cvtepu16_epi32(codes), 16)
                                   : _mm256_castps_si256(_mm256_cvtph_ps(codes));
    }
    __m128i codes = _mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i *)src));
    if (type == LK_FLOAT8_E5M2) {
        return _mm256_castps_si256(_mm256_cvtph_ps(_mm_slli_epi16(codes, 8)));
    }
    /* Moved into a float16's fields, e4m3fn reads as 1/256 of its value. */
    __m128i halves = _mm_andnot_si128(_mm_set1_epi16(0x4000), _mm_slli_epi16(codes, 7));
    return _mm256_castps_si256(_mm256_mul_ps(_mm256_cvtph_ps(halves), _mm256_set1_ps(256.0F)));
}

LK_VECTOR_INLINE bool holds_nan(const char *src, lk_float_format format) {
    const uint32_t below_nan = format.overflow - (format.overflow == format.nan);
    if (format.bytes == 1) {
        __m256i magnitudes = _mm256_and_si256(lk_load(src), _mm256_set1_epi8(INT8_MAX));
        return _mm256_movemask_epi8(
            _mm256_cmpgt_epi8(magnitudes, _mm256_set1_epi8((char)below_nan)));
    }
    const __m256i mask = _mm256_set1_epi16(INT16_MAX);
    __m256i largest = _mm256_max_epi16(_mm256_and_si256(lk_load(src), mask),
                                       _mm256_and_si256(lk_load(src + sizeof(__m256i)), mask));
    return _mm256_movemask_epi8(_mm256_cmpgt_epi16(largest, _mm256_set1_epi16((short)below_nan)));
}

LK_VECTOR_INLINE bool widen_group(const char *src, char *dst, lk_narrow type) {
    if (type != LK_BFLOAT16 && holds_nan(src, lk_format_of(type))) {
        return false;
    }
    LK_UNROLL
    for (size_t index = 0; index < GROUP; index += 8) {
        lk_store(dst + 4 * index, widen_eight(src + index * lk_format_of(type).bytes, type));
    }
    return true;
}

#include "tensor/kernels/cast_loops.h"

const lk_kernels lk_avx2_kernels = {
    .transpose = LK_TRANSPOSE_TABLE,
    .transpose_staged = LK_STAGED_TABLE,
    .transpose_direct = LK_DIRECT_TABLE,
    .narrow = LK_CAST_TABLE(narrow),
    .widen = LK_CAST_TABLE(widen),
};

#endif
