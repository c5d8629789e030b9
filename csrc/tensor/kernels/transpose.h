/* The plane kernels that the vector tiers share. kernels.h says what each one takes. */
#ifndef LK_TENSOR_KERNELS_TRANSPOSE_H
#define LK_TENSOR_KERNELS_TRANSPOSE_H

#include "tensor/kernels/kernels.h"

void lk_transpose_1(const lk_plane *plane);
void lk_transpose_2(const lk_plane *plane);
void lk_transpose_4(const lk_plane *plane);
void lk_transpose_8(const lk_plane *plane);

void lk_copy_rows(const lk_plane *plane);

#define LK_TRANSPOSE_TABLE                                                                         \
    {[1] = lk_transpose_1, [2] = lk_transpose_2, [4] = lk_transpose_4, [8] = lk_transpose_8}

#endif
