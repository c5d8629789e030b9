/* The C core's own tests. They need no Python, so they also run sanitized and cross-compiled. */
#ifndef LK_TESTS_CHECK_H
#define LK_TESTS_CHECK_H

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tensor/copy.h"

#define CHECK(condition, ...)                                                                      \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: failed: %s: ", __FILE__, __LINE__, #condition);                \
            fprintf(stderr, __VA_ARGS__);                                                          \
            fputc('\n', stderr);                                                                   \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)

/* Seeded: the same on every run. */
size_t random_below(size_t limit);

/* Random bytes in a block of exactly this size, so that the sanitizer sees any step outside. */
char *random_bytes(size_t size);

void test_planes(const lk_kernels *kernels);
void test_random_views(const lk_kernels *kernels);
void test_taps(const lk_kernels *kernels);
void test_distant_columns(const lk_kernels *kernels);
void test_shared_boxes(const lk_kernels *kernels);
void test_view_limits(const lk_kernels *kernels);
void test_widening(const lk_kernels *kernels);
void test_narrowing(const lk_kernels *kernels);
void test_cast_tails(const lk_kernels *kernels);
void test_packing(const lk_kernels *kernels);
void test_writer(const lk_kernels *kernels);
void test_onnx_scan(const lk_kernels *kernels);

#endif
