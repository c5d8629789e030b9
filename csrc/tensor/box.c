/* Turns a box into planes, and each plane into blocks that stay in cache while a kernel turns them.
 *
 * A plane's columns are the axis along which the output is contiguous, and its rows the axis along
 * which the source is most nearly so. A tail that is contiguous on both sides becomes one element.
 */
#include "tensor/box.h"

#include <stdlib.h>
#include <string.h>

#include "core/buffer.h"

/* In bytes unless named otherwise, and found by measurement. */
enum {
    CACHE_LINE = 64,
    LONG_ELEMENT = 256,   /* streams well by itself, and needs no blocks */
    SHORT_SIDE = 128,     /* a side this short is never cut */
    THIN_BLOCK = 16384,   /* a block with a short side: half of a small L1 cache */
    BLOCK_HEIGHT = 512,   /* other blocks: the run read from each source column... */
    BLOCK_WIDTH = 256,    /* ...and the run written to each output row */
    TILE_ELEMENTS = 32,   /* the longest side of any kernel's tile */
    PREFETCHED_COLS = 16, /* the processor follows this many source columns by itself */
    CACHED_PLANE = 32768, /* a plane this small gains nothing from staging */
};

typedef struct {
    lk_plane plane; /* its dst_row counts output bytes */
    size_t items;   /* in an element */
    size_t out_width;
    size_t block_rows;
    size_t block_cols;
    lk_plane_kernel move;
    lk_plane_kernel copy_rows;
    lk_cast_kernel cast;
    /* Source columns that lie far apart miss the prefetcher, and at a power-of-two stride they
     * evict each other. So a block is first copied here in long runs. Null if not needed. */
    char *source_stage;
    /* A block is turned into this, and cast from here to the output. Null if not needed. */
    char *cast_stage;
    size_t outer_rank;
    lk_box_axis outer[LK_MAX_RANK];
} schedule;

/* An odd number of cache lines, so that staged rows spread over all the cache's sets. */
static size_t staged_stride(size_t bytes) {
    return ((bytes + CACHE_LINE - 1) / CACHE_LINE | 1) * CACHE_LINE;
}

static void stage_source(const schedule *job, lk_plane *block) {
    const size_t run = block->rows * block->width;
    const size_t stride = staged_stride(run);
    const lk_plane columns = {.src = block->src,
                              .dst = job->source_stage,
                              .width = run,
                              .rows = block->cols,
                              .cols = 1,
                              .src_row = block->src_col,
                              .dst_row = (ptrdiff_t)stride};
    job->copy_rows(&columns);
    block->src = job->source_stage;
    block->src_col = (ptrdiff_t)stride;
    block->src_end = block->src + block->cols * stride;
}

static void move_and_cast(const schedule *job, const lk_plane *block) {
    const size_t run = block->cols * block->width;
    const bool one_run = block->dst_row == (ptrdiff_t)(block->cols * job->out_width) &&
                         (run <= BLOCK_WIDTH || run % BLOCK_WIDTH != 0);
    lk_plane staged = *block;
    staged.dst = job->cast_stage;
    staged.dst_row = (ptrdiff_t)(one_run ? run : staged_stride(run));
    job->move(&staged);
    const size_t runs = one_run ? 1 : block->rows;
    const size_t items = block->rows / runs * block->cols * job->items;
    for (size_t row = 0; row < runs; row++) {
        job->cast(staged.dst + lk_steps(row, staged.dst_row),
                  block->dst + lk_steps(row, block->dst_row), items);
    }
}

static void copy_block(const schedule *job, lk_plane *block) {
    if (job->source_stage) {
        stage_source(job, block);
    }
    if (job->cast_stage) {
        move_and_cast(job, block);
    } else if (job->cast) {
        job->cast(block->src, block->dst, job->items);
    } else {
        job->move(block);
    }
}

static void copy_plane(const schedule *job, const char *src, char *dst) {
    const lk_plane *plane = &job->plane;
    for (size_t row = 0; row < plane->rows; row += job->block_rows) {
        for (size_t col = 0; col < plane->cols; col += job->block_cols) {
            lk_plane block = *plane;
            block.rows = lk_min(job->block_rows, plane->rows - row);
            block.cols = lk_min(job->block_cols, plane->cols - col);
            block.src = src + lk_steps(row, plane->src_row) + lk_steps(col, plane->src_col);
            block.dst = dst + lk_steps(row, plane->dst_row) + col * job->out_width;
            copy_block(job, &block);
        }
    }
}

static void copy_planes(const schedule *job, const char *src, char *dst) {
    size_t position[LK_MAX_RANK];
    memset(position, 0, job->outer_rank * sizeof *position);
    size_t moved;
    do {
        copy_plane(job, src, dst);
        for (moved = job->outer_rank; moved > 0; moved--) {
            const lk_box_axis *axis = &job->outer[moved - 1];
            if (++position[moved - 1] < axis->extent) {
                src += axis->src;
                dst += axis->dst;
                break;
            }
            position[moved - 1] = 0;
            src -= lk_steps(axis->extent - 1, axis->src);
            dst -= lk_steps(axis->extent - 1, axis->dst);
        }
    } while (moved > 0);
}

/* The axis whose source items lie closest, if they lie closer than the columns'; else the last. */
static size_t row_axis(const lk_box *box, size_t rank, ptrdiff_t src_col) {
    size_t chosen = rank - 1;
    size_t closest = lk_magnitude(src_col);
    for (size_t index = 0; index < rank; index++) {
        size_t distance = lk_magnitude(box->axes[index].src);
        if (distance != 0 && distance < closest && box->axes[index].extent > 1) {
            chosen = index;
            closest = distance;
        }
    }
    return chosen;
}

static void choose_plane(schedule *job, const lk_box *box, size_t out_size) {
    size_t rank = box->rank;
    const bool has_tail = box->axes[rank - 1].src == (ptrdiff_t)box->item_size;
    job->items = has_tail ? box->axes[--rank].extent : 1;
    job->out_width = job->items * out_size;
    lk_box_axis cols = {.extent = 1};
    lk_box_axis rows = {.extent = 1};
    if (rank > 0 && box->axes[rank - 1].dst == (ptrdiff_t)job->out_width) {
        cols = box->axes[--rank];
    }
    const size_t chosen = row_axis(box, rank, cols.src);
    job->outer_rank = 0;
    for (size_t index = 0; index < rank; index++) {
        *(index == chosen ? &rows : &job->outer[job->outer_rank++]) = box->axes[index];
    }
    job->plane = (lk_plane){.src_end = box->src_end,
                            .width = job->items * box->item_size,
                            .rows = rows.extent,
                            .cols = cols.extent,
                            .src_row = rows.src,
                            .src_col = cols.src,
                            .dst_row = rows.dst};
}

/* A length near `wanted` that cuts `extent` into like parts, so that no sliver is left. */
static size_t block_side(size_t extent, size_t wanted) {
    if (extent <= wanted + wanted / 4) {
        return extent;
    }
    const size_t parts = (extent + wanted - 1) / wanted;
    const size_t length = (extent + parts - 1) / parts;
    return lk_min((length + TILE_ELEMENTS - 1) / TILE_ELEMENTS * TILE_ELEMENTS, wanted);
}

static size_t thin_block_length(size_t short_side) {
    return THIN_BLOCK / short_side / CACHE_LINE * CACHE_LINE;
}

static void choose_blocks(schedule *job) {
    const lk_plane *plane = &job->plane;
    const size_t width = plane->width;
    size_t rows = plane->rows;
    size_t cols = plane->cols;
    if (width >= LONG_ELEMENT) {
        rows = job->cast ? 1 : rows;
        cols = job->cast ? 1 : cols;
    } else if (rows * cols * width <= THIN_BLOCK) {
        /* One block. */
    } else if (rows * width <= SHORT_SIDE) {
        cols = block_side(cols, thin_block_length(rows * width));
    } else if (cols * width <= SHORT_SIDE && cols <= PREFETCHED_COLS) {
        rows = block_side(rows, thin_block_length(cols * width));
    } else {
        rows = block_side(rows, lk_max(BLOCK_HEIGHT / width, PREFETCHED_COLS));
        cols = block_side(cols, lk_max(BLOCK_WIDTH / width, PREFETCHED_COLS));
    }
    job->block_rows = rows;
    job->block_cols = cols;
}

static bool needs_source_stage(const schedule *job) {
    const lk_plane *plane = &job->plane;
    return plane->src_row == (ptrdiff_t)plane->width && plane->width <= LK_WIDEST_TRANSPOSE &&
           lk_magnitude(plane->src_col) >= BLOCK_HEIGHT &&
           plane->rows * plane->width >= CACHE_LINE && plane->cols > PREFETCHED_COLS &&
           plane->rows * plane->cols * plane->width > CACHED_PLANE;
}

bool lk_box_copy(const lk_box *box, const lk_kernels *kernels, const lk_cast *cast,
                 lk_status *status) {
    schedule job;
    job.cast = cast ? cast->kernel : NULL;
    job.copy_rows = kernels->copy_rows;
    choose_plane(&job, box, cast ? cast->item_size : box->item_size);
    choose_blocks(&job);
    const size_t width = job.plane.width;
    const bool turns = width <= LK_WIDEST_TRANSPOSE && job.plane.src_row == (ptrdiff_t)width;
    job.move = turns && kernels->transpose[width] ? kernels->transpose[width] : lk_gather;

    const size_t source_bytes =
        needs_source_stage(&job) ? job.block_cols * staged_stride(job.block_rows * width) : 0;
    const size_t cast_bytes =
        cast && width < LONG_ELEMENT ? job.block_rows * staged_stride(job.block_cols * width) : 0;
    char *memory = NULL;
    job.source_stage = NULL;
    job.cast_stage = NULL;
    if (source_bytes || cast_bytes) {
        memory = lk_allocate(source_bytes + cast_bytes + CACHE_LINE, 1, status);
        if (!memory) {
            return false;
        }
        char *aligned = memory + (0 - (uintptr_t)memory) % CACHE_LINE;
        job.source_stage = source_bytes ? aligned : NULL;
        job.cast_stage = cast_bytes ? aligned + source_bytes : NULL;
    }
    copy_planes(&job, box->src, box->dst);
    free(memory);
    return true;
}
