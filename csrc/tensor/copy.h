/* Copies a strided view into C order, converting its items on the way if asked. */
#ifndef LK_TENSOR_COPY_H
#define LK_TENSOR_COPY_H

#include "tensor/kernels/kernels.h"
#include "tensor/view.h"

/* The least work for one thread. Below it, starting a thread costs more than it saves. */
#define LK_BYTES_PER_THREAD (2 * LK_MIB)

typedef struct {
    const lk_kernels *kernels;
    size_t threads; /* the most that one call may use */
} lk_engine;

typedef struct {
    lk_cast_kernel kernel;
    size_t item_size; /* of the result */
} lk_cast;

/* How many of `most` threads would speed up a copy of this many bytes, at this moment. */
size_t lk_useful_threads(size_t most, size_t bytes);

/* Writes items first to first + count of the view to dst, which must not overlap it.
 * `cast` may be null. Fails only for want of memory. */
bool lk_copy(const lk_engine *engine, const lk_view *view, size_t first, size_t count,
             const lk_cast *cast, char *dst, lk_status *status);

#endif
