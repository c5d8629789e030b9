/* Turns a box into planes, and each plane into blocks that stay in cache while a kernel turns them.
 *
 * A plane's columns are the axis along which the output is contiguous, and its rows the axis along
 * which the source is most nearly so. A tail that is contiguous on both sides becomes one element.
 */
#include "tensor/box.h"

#include <stdlib.h>
#include <string.h>

#include "core/buffer.h"

/* Found by measurement. */
enum {
    LONG_ELEMENT = 256,   /* bytes: streams well by itself, and needs no blocks */
    SHORT_SIDE = 128,     /* bytes: a side this short is never cut */
    THIN_BLOCK = 16384,   /* bytes in a block with a short side: half of a small L1 cache */
    CACHED_PLANE = 32768, /* bytes: a plane this small gains nothing from staging */
    FAR_COLUMNS = 256,    /* bytes between source columns that are worth staging */
    FOLLOWED_COLS = 16,   /* the processor prefetches this many source columns by itself */
    LONG_RUN = 512,       /* bytes: a run of this length is read from memory at full speed */
    BLOCK_SIDE = 128,     /* the most columns in a block, if they are distant */
    CACHE_SETS = 64,      /* of an L1 cache */
    CROWD = 16,           /* the most columns in one set that are worth reading without a stage */
    NEAR_AHEAD = 8192,    /* bytes: a prefetch this far ahead is in time */
    FAR_AHEAD = 262144,   /* bytes: one further ahead may be evicted before it is used */
    CACHED_BOX = 6 << 20, /* bytes: a smaller box may be in cache, where prefetches only cost */
};

typedef struct {
    lk_plane plane; /* its dst_row counts output bytes */
    size_t items;   /* in an element */
    size_t out_width;
    size_t block_rows;
    size_t block_cols;
    lk_plane_kernel move;
    lk_staged_kernel move_staged;
    lk_direct_kernel move_direct;
    lk_cast_kernel cast;
    char *stage; /* for move_staged; null if that is not used */
    /* A block is turned into this, and cast from here to the output. Null if not needed. */
    char *cast_stage;
    /* Planes that are one block each go to the kernel a whole axis at a time. */
    lk_copy_axis batch;
    size_t outer_rank;
    lk_copy_axis outer[LK_MAX_RANK];
} schedule;

/* Rounds a staged row up to an odd number of cache lines, so that the rows spread over all the
 * cache's sets. */
static size_t staged_stride(size_t bytes) {
    return ((bytes + LK_CACHE_LINE - 1) / LK_CACHE_LINE | 1) * LK_CACHE_LINE;
}

static void move(const schedule *job, const lk_plane *block, lk_next_block next) {
    const size_t side = lk_min(block->rows, block->cols) * block->width;
    if (job->move_direct && side >= LK_CACHE_LINE) {
        job->move_direct(block, next);
    } else if (job->stage && side >= LK_TILE_BYTES) {
        job->move_staged(block, job->stage, next);
    } else {
        job->move(block, LK_ONE_PLANE);
    }
}

static void move_and_cast(const schedule *job, const lk_plane *block, lk_next_block next) {
    const size_t run = block->cols * block->width;
    /* Adjacent rows are cast in one call, unless their stride would make them evict each other. */
    const bool one_run =
        block->dst_row == (ptrdiff_t)(block->cols * job->out_width) && run % LONG_RUN != 0;
    lk_plane staged = *block;
    staged.dst = job->cast_stage;
    staged.dst_row = (ptrdiff_t)(one_run ? run : staged_stride(run));
    next.dst = 0;
    move(job, &staged, next);
    const size_t runs = one_run ? 1 : block->rows;
    const size_t items = block->rows / runs * block->cols * job->items;
    for (size_t row = 0; row < runs; row++) {
        job->cast(staged.dst + lk_steps(row, staged.dst_row),
                  block->dst + lk_steps(row, block->dst_row), items);
    }
}

static void copy_block(const schedule *job, const lk_plane *block, lk_next_block next) {
    if (job->cast_stage) {
        move_and_cast(job, block, next);
    } else if (job->cast) {
        job->cast(block->src, block->dst, job->items);
    } else {
        move(job, block, next);
    }
}

/* The way from the block at (row, col) to the next block. */
static lk_next_block to_next_block(const schedule *job, size_t row, size_t col) {
    lk_next_block next = {0, 0};
    size_t rows = 0;
    size_t cols = 0 - col;
    if (col + job->block_cols < job->plane.cols) {
        cols = job->block_cols;
    } else if (row + job->block_rows < job->plane.rows) {
        rows = job->block_rows;
    } else {
        rows = 0 - row;
        if (job->outer_rank) {
            const lk_copy_axis *planes = &job->outer[job->outer_rank - 1];
            next = (lk_next_block){(size_t)planes->src, (size_t)planes->dst};
        }
    }
    next.src += rows * (size_t)job->plane.src_row + cols * (size_t)job->plane.src_col;
    next.dst += rows * (size_t)job->plane.dst_row + cols * job->out_width;
    return next;
}

static void copy_plane(const schedule *job, const char *src, char *dst) {
    const lk_plane *plane = &job->plane;
    if (job->batch.extent > 1) {
        lk_plane first = *plane;
        first.src = src;
        first.dst = dst;
        job->move(&first, &job->batch);
        return;
    }
    for (size_t row = 0; row < plane->rows; row += job->block_rows) {
        for (size_t col = 0; col < plane->cols; col += job->block_cols) {
            lk_plane block = *plane;
            block.rows = lk_min(job->block_rows, plane->rows - row);
            block.cols = lk_min(job->block_cols, plane->cols - col);
            block.src = src + lk_steps(row, plane->src_row) + lk_steps(col, plane->src_col);
            block.dst = dst + lk_steps(row, plane->dst_row) + col * job->out_width;
            copy_block(job, &block, to_next_block(job, row, col));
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
            const lk_copy_axis *axis = &job->outer[moved - 1];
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
    lk_copy_axis cols = {.extent = 1};
    lk_copy_axis rows = {.extent = 1};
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

/* A length of `most` or less that cuts `extent` into like parts, so that no sliver is left. */
static size_t block_side(size_t extent, size_t most) {
    const size_t parts = (extent + most - 1) / most;
    const size_t length = (extent + parts - 1) / parts;
    return parts == 1 ? extent
                      : lk_min((length + LK_TILE_BYTES - 1) / LK_TILE_BYTES * LK_TILE_BYTES, most);
}

static size_t thin_block_length(size_t short_side) {
    return THIN_BLOCK / short_side / LK_CACHE_LINE * LK_CACHE_LINE;
}

/* Whether more than `most` of these lines fall in one set of an L1 cache. */
static bool are_crowded(size_t count, ptrdiff_t stride, size_t most) {
    size_t taken[CACHE_SETS] = {0};
    for (size_t index = 0; index < count; index++) {
        if (++taken[index * lk_magnitude(stride) / LK_CACHE_LINE % CACHE_SETS] > most) {
            return true;
        }
    }
    return false;
}

static bool needs_stage(const lk_plane *plane, const lk_box *box) {
    /* Single bytes need strips of 16 rows. Those gain only in the cache, and on unaligned rows. */
    if (plane->width == 1 &&
        (box->whole_bytes > CACHED_BOX || lk_magnitude(plane->dst_row) % LK_TILE_BYTES == 0 ||
         are_crowded(16, plane->dst_row, 6))) {
        return true;
    }
    return lk_min(plane->rows, plane->cols) * plane->width < LK_CACHE_LINE ||
           are_crowded(lk_min(plane->cols, BLOCK_SIDE), plane->src_col, CROWD);
}

static void choose_kernels(schedule *job, const lk_box *box, const lk_kernels *kernels) {
    const lk_plane *plane = &job->plane;
    const size_t width = plane->width;
    job->move = lk_gather;
    job->move_staged = NULL;
    job->move_direct = NULL;
    if (width > LK_WIDEST_TRANSPOSE || plane->src_row != (ptrdiff_t)width ||
        !kernels->transpose[width]) {
        return;
    }
    job->move = kernels->transpose[width];
    if (lk_magnitude(plane->src_col) >= FAR_COLUMNS && plane->cols > FOLLOWED_COLS &&
        lk_min(plane->rows, plane->cols) * width >= LK_TILE_BYTES &&
        plane->rows * plane->cols * width > CACHED_PLANE) {
        if (needs_stage(plane, box)) {
            job->move_staged = kernels->transpose_staged[width];
        } else {
            job->move_direct = kernels->transpose_direct[width];
        }
    }
}

static void choose_blocks(schedule *job) {
    const size_t width = job->plane.width;
    size_t rows = job->plane.rows;
    size_t cols = job->plane.cols;
    if (width >= LONG_ELEMENT) {
        rows = job->cast ? 1 : rows;
        cols = job->cast ? 1 : cols;
    } else if (job->move_staged) {
        rows = block_side(rows, LONG_RUN / width);
        cols = block_side(cols, BLOCK_SIDE);
    } else if (job->move_direct) {
        /* Its prefetches come out even if the block is a stack of squares. */
        cols = block_side(cols, BLOCK_SIDE);
        rows = block_side(rows, lk_max(LONG_RUN / width / cols, 1) * cols);
    } else if (rows * cols * width <= THIN_BLOCK) {
        /* The whole plane is one block. */
    } else if (rows * width <= SHORT_SIDE) {
        cols = block_side(cols, thin_block_length(rows * width));
    } else if (cols * width <= SHORT_SIDE && cols <= FOLLOWED_COLS) {
        rows = block_side(rows, thin_block_length(cols * width));
    } else {
        rows = block_side(rows, lk_max(FAR_COLUMNS / width, FOLLOWED_COLS));
        cols = block_side(cols, lk_max((job->move == lk_gather ? LK_CACHE_LINE : LONG_RUN) / width,
                                       FOLLOWED_COLS));
    }
    job->block_rows = rows;
    job->block_cols = cols;
}

/* Sets the prefetch hints for small planes that lie back to back on both sides, as conv weights do.
 * The processor cannot foresee the order within them, but source and output advance in step. */
static void choose_prefetch(schedule *job, const lk_box *box) {
    lk_plane *plane = &job->plane;
    const size_t bytes = plane->rows * plane->cols * plane->width;
    if (job->outer_rank == 0 || job->cast || bytes > FAR_AHEAD) {
        return;
    }
    const lk_copy_axis *planes = &job->outer[job->outer_rank - 1];
    if (planes->src == (ptrdiff_t)bytes && planes->dst == planes->src &&
        box->whole_bytes > CACHED_BOX) {
        plane->dst_ahead = lk_max(bytes, NEAR_AHEAD);
        plane->src_ahead = plane->dst_ahead + ((uintptr_t)box->src - (uintptr_t)box->dst);
    }
}

bool lk_box_copy(const lk_box *box, const lk_kernels *kernels, const lk_cast *cast,
                 lk_status *status) {
    schedule job;
    job.cast = cast ? cast->kernel : NULL;
    choose_plane(&job, box, cast ? cast->item_size : box->item_size);
    choose_kernels(&job, box, kernels);
    choose_blocks(&job);
    choose_prefetch(&job, box);
    const size_t width = job.plane.width;
    const size_t stage_bytes = job.move_staged ? lk_stage_size(job.block_cols) : 0;
    const size_t cast_bytes =
        cast && width < LONG_ELEMENT ? job.block_rows * staged_stride(job.block_cols * width) : 0;
    const bool batches = job.outer_rank > 0 && !cast && !stage_bytes && !job.move_direct &&
                         job.block_rows == job.plane.rows && job.block_cols == job.plane.cols;
    job.batch = batches ? job.outer[--job.outer_rank] : *LK_ONE_PLANE;
    char *memory = NULL;
    job.stage = NULL;
    job.cast_stage = NULL;
    if (stage_bytes || cast_bytes) {
        memory = lk_allocate(stage_bytes + cast_bytes + LK_CACHE_LINE, 1, status);
        if (!memory) {
            return false;
        }
        char *aligned = lk_next_cache_line(memory);
        job.stage = stage_bytes ? aligned : NULL;
        job.cast_stage = cast_bytes ? aligned + stage_bytes : NULL;
    }
    copy_planes(&job, box->src, box->dst);
    free(memory);
    return true;
}
