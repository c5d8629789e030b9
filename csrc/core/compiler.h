/* The few compiler features that we use beyond C11, each with a fallback. */
#ifndef LK_CORE_COMPILER_H
#define LK_CORE_COMPILER_H

#include <stdint.h>

#ifdef __SANITIZE_ADDRESS__
#define LK_SANITIZED
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define LK_SANITIZED
#endif
#endif

/* Sanitized builds neither inline nor unroll: with a check around every access, the kernels would
 * take minutes to compile. */
#if defined(__GNUC__) && !defined(LK_SANITIZED)
#define LK_ALWAYS_INLINE static inline __attribute__((always_inline))
#define LK_UNROLL _Pragma("GCC unroll 16")
#else
#define LK_ALWAYS_INLINE static inline
#define LK_UNROLL
#endif

#ifdef __GNUC__
/* Prefetches into the L2 cache, since a fetch into L1 holds one of the few slots that real loads
 * need. The address is computed in integers, because it may lie outside the object. */
#define LK_PREFETCH(base, offset)                                                                  \
    __builtin_prefetch((const void *)((uintptr_t)(base) + (offset)), 0, 2)
#define LK_NO_UNROLL _Pragma("GCC unroll 1")
#define LK_LIKELY(condition) __builtin_expect(condition, 1)
#else
#define LK_PREFETCH(base, offset) ((void)(base))
#define LK_NO_UNROLL
#define LK_LIKELY(condition) (condition)
#endif

#ifdef __MINGW32__
/* To MinGW, the plain "printf" format means an old Microsoft one, which lacks %zu. */
#include <stdio.h>
#define LK_PRINTF(text, first) __attribute__((format(__MINGW_PRINTF_FORMAT, text, first)))
#elif defined(__GNUC__)
#define LK_PRINTF(text, first) __attribute__((format(printf, text, first)))
#else
#define LK_PRINTF(text, first)
#endif

#define LK_COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

#endif
