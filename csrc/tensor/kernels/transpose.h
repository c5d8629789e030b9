/* The plane kernels that the vector tiers share. kernels.h says what each one takes. */
#ifndef LK_TENSOR_KERNELS_TRANSPOSE_H
#define LK_TENSOR_KERNELS_TRANSPOSE_H

#include "tensor/kernels/kernels.h"

void lk_transpose_1(const lk_plane *plane, const lk_copy_axis *batch);
void lk_transpose_2(const lk_plane *plane, const lk_copy_axis *batch);
void lk_transpose_4(const lk_plane *plane, const lk_copy_axis *batch);
void lk_transpose_8(const lk_plane *plane, const lk_copy_axis *batch);

void lk_transpose_staged_1(const lk_plane *block, char *stage, lk_next_block next);
void lk_transpose_staged_2(const lk_plane *block, char *stage, lk_next_block next);
void lk_transpose_staged_4(const lk_plane *block, char *stage, lk_next_block next);

void lk_transpose_direct_1(const lk_plane *block, lk_next_block next);
void lk_transpose_direct_2(const lk_plane *block, lk_next_block next);
void lk_transpose_direct_4(const lk_plane *block, lk_next_block next);

#define LK_TRANSPOSE_TABLE                                                                         \
    {[1] = lk_transpose_1, [2] = lk_transpose_2, [4] = lk_transpose_4, [8] = lk_transpose_8}
#define LK_STAGED_TABLE                                                                            \
    {[1] = lk_transpose_staged_1, [2] = lk_transpose_staged_2, [4] = lk_transpose_staged_4}
#define LK_DIRECT_TABLE                                                                            \
    {[1] = lk_transpose_direct_1, [2] = lk_transpose_direct_2, [4] = lk_transpose_direct_4}

#endif
