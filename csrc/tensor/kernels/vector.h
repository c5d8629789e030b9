/* The vector type of this processor and the few operations that transposes need. A vector is
 * LK_LANES lanes of LK_LANE bytes, and no operation moves a byte from one lane to another. */
#ifndef LK_TENSOR_KERNELS_VECTOR_H
#define LK_TENSOR_KERNELS_VECTOR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "core/compiler.h"
#include "core/cpu.h"

#define LK_LANE ((size_t)16)

#ifdef LK_BUILDS_AVX2
#include <immintrin.h>

#define LK_VECTOR_CODE __attribute__((target("avx2,f16c")))
#define LK_VECTOR_INLINE LK_VECTOR_CODE LK_ALWAYS_INLINE
#define LK_LANES ((size_t)2)

typedef __m256i lk_vector;

LK_VECTOR_INLINE lk_vector lk_load(const char *src) {
    return _mm256_loadu_si256((const __m256i *)src);
}

LK_VECTOR_INLINE void lk_store(char *dst, lk_vector value) {
    _mm256_storeu_si256((__m256i *)dst, value);
}

/* Loads lane n from src + n * step. */
LK_VECTOR_INLINE lk_vector lk_load_lanes(const char *src, ptrdiff_t step) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)src)),
                                   _mm_loadu_si128((const __m128i *)(src + step)), 1);
}

LK_VECTOR_INLINE void lk_store_lane(char *dst, lk_vector value, size_t lane) {
    _mm_storeu_si128((__m128i *)dst,
                     lane ? _mm256_extracti128_si256(value, 1) : _mm256_castsi256_si128(value));
}

/* Alternates the elements of the low or the high halves of a's and b's lanes. */
LK_VECTOR_INLINE lk_vector lk_zip(lk_vector a, lk_vector b, size_t width, bool high) {
    switch (width) {
    case 1:
        return high ? _mm256_unpackhi_epi8(a, b) : _mm256_unpacklo_epi8(a, b);
    case 2:
        return high ? _mm256_unpackhi_epi16(a, b) : _mm256_unpacklo_epi16(a, b);
    case 4:
        return high ? _mm256_unpackhi_epi32(a, b) : _mm256_unpacklo_epi32(a, b);
    default:
        return high ? _mm256_unpackhi_epi64(a, b) : _mm256_unpacklo_epi64(a, b);
    }
}

/* Byte n of each lane becomes that lane's byte indices[n], or zero for an index of 128. */
LK_VECTOR_INLINE lk_vector lk_pick(lk_vector value, lk_vector indices) {
    return _mm256_shuffle_epi8(value, indices);
}

LK_VECTOR_INLINE lk_vector lk_or(lk_vector a, lk_vector b) { return _mm256_or_si256(a, b); }

#elif defined(LK_BUILDS_NEON)
#include <arm_neon.h>

#define LK_VECTOR_CODE
#define LK_VECTOR_INLINE LK_ALWAYS_INLINE
#define LK_LANES ((size_t)1)

typedef uint8x16_t lk_vector;

LK_VECTOR_INLINE lk_vector lk_load(const char *src) { return vld1q_u8((const uint8_t *)src); }

LK_VECTOR_INLINE void lk_store(char *dst, lk_vector value) { vst1q_u8((uint8_t *)dst, value); }

LK_VECTOR_INLINE lk_vector lk_load_lanes(const char *src, ptrdiff_t step) {
    (void)step;
    return lk_load(src);
}

LK_VECTOR_INLINE void lk_store_lane(char *dst, lk_vector value, size_t lane) {
    (void)lane;
    lk_store(dst, value);
}

#define LK_ZIP_AS(type)                                                                            \
    vreinterpretq_u8_##type(                                                                       \
        high ? vzip2q_##type(vreinterpretq_##type##_u8(a), vreinterpretq_##type##_u8(b))           \
             : vzip1q_##type(vreinterpretq_##type##_u8(a), vreinterpretq_##type##_u8(b)))

LK_VECTOR_INLINE lk_vector lk_zip(lk_vector a, lk_vector b, size_t width, bool high) {
    switch (width) {
    case 1:
        return high ? vzip2q_u8(a, b) : vzip1q_u8(a, b);
    case 2:
        return LK_ZIP_AS(u16);
    case 4:
        return LK_ZIP_AS(u32);
    default:
        return LK_ZIP_AS(u64);
    }
}

LK_VECTOR_INLINE lk_vector lk_pick(lk_vector value, lk_vector indices) {
    return vqtbl1q_u8(value, indices);
}

LK_VECTOR_INLINE lk_vector lk_or(lk_vector a, lk_vector b) { return vorrq_u8(a, b); }

#endif

#endif
