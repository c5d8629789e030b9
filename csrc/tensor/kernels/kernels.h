/* The innermost loops, as one table for each instruction set. No pointer needs to be aligned. */
#ifndef LK_TENSOR_KERNELS_KERNELS_H
#define LK_TENSOR_KERNELS_KERNELS_H

#include <stddef.h>

#include "core/cpu.h"
#include "core/sizes.h"
#include "core/status.h"

/* A two-dimensional copy. Element (r, c) goes from src + r * src_row + c * src_col
 * to dst + r * dst_row + c * width. */
typedef struct {
    const char *src;
    const char *src_end; /* a kernel may read bytes that it does not need, up to here */
    char *dst;
    size_t width; /* of an element, in bytes */
    size_t rows;
    size_t cols;
    ptrdiff_t src_row;
    ptrdiff_t src_col;
    ptrdiff_t dst_row;
    /* Prefetch hints: the distances from any output address to a later plane's output and source.
     * Zero means none. */
    size_t dst_ahead;
    size_t src_ahead;
} lk_plane;

/* An axis of a copy, with its strides in bytes on both sides. */
typedef struct {
    size_t extent;
    ptrdiff_t src;
    ptrdiff_t dst;
} lk_copy_axis;

#define LK_ONE_PLANE (&(const lk_copy_axis){.extent = 1})

/* Copies the plane at each step of `batch`. A small plane costs less than a call does. */
typedef void (*lk_plane_kernel)(const lk_plane *plane, const lk_copy_axis *batch);

/* A prefetch hint: the distances from a block's source and output to those of the next block. */
typedef struct {
    size_t src;
    size_t dst;
} lk_next_block;

/* Copies one block through a stage of lk_stage_size bytes that starts on a cache line. The block
 * has LK_TILE_BYTES bytes of rows and of columns at least. */
typedef void (*lk_staged_kernel)(const lk_plane *block, char *stage, lk_next_block next);

/* Copies one block that has a cache line of rows and of columns at least. */
typedef void (*lk_direct_kernel)(const lk_plane *block, lk_next_block next);

#define LK_TILE_BYTES ((size_t)32)
/* The bytes of each column that are staged at a time, so that the stage stays in the L1 cache. */
#define LK_STAGED_RUN ((size_t)128)
/* A row of the stage holds the runs of four columns. The extra cache line spreads the rows over all
 * of the cache's sets. */
#define LK_STAGE_STRIDE ((4 * LK_STAGED_RUN) + LK_CACHE_LINE)

static inline size_t lk_stage_size(size_t cols) {
    return (cols + LK_TILE_BYTES) / 4 * LK_STAGE_STRIDE;
}

typedef void (*lk_cast_kernel)(const char *src, char *dst, size_t count);

/* The types that convert from and to float32. */
typedef enum {
    LK_BFLOAT16,
    LK_FLOAT16,
    LK_FLOAT8_E4M3FN,
    LK_FLOAT8_E5M2,
    LK_NARROW_COUNT
} lk_narrow;

#define LK_WIDEST_TRANSPOSE 8

typedef struct {
    /* The transposes by element width, or null where there is none. They need src_row == width. */
    lk_plane_kernel transpose[LK_WIDEST_TRANSPOSE + 1];
    lk_staged_kernel transpose_staged[LK_WIDEST_TRANSPOSE + 1];
    lk_direct_kernel transpose_direct[LK_WIDEST_TRANSPOSE + 1];
    lk_cast_kernel narrow[LK_NARROW_COUNT];
    lk_cast_kernel widen[LK_NARROW_COUNT];
} lk_kernels;

/* Copies any plane, one element at a time. */
void lk_gather(const lk_plane *plane, const lk_copy_axis *batch);

extern const lk_kernels lk_portable_kernels;
extern const lk_kernels lk_avx2_kernels;
extern const lk_kernels lk_neon_kernels;

/* Finds the tier of this name, or the best one that runs here for a null or empty name. */
bool lk_tier_find(const char *name, lk_tier *tier, lk_status *status);

/* The kernels of a tier, which must be one that this processor runs. */
const lk_kernels *lk_tier_kernels(lk_tier tier);

#endif
