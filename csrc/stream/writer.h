/* Sends segments to a file, a callback or memory, through buffers of a fixed size. */
#ifndef LK_STREAM_WRITER_H
#define LK_STREAM_WRITER_H

#include "core/sizes.h"
#include "core/thread.h"
#include "stream/segment.h"

#define LK_WRITER_BUFFER (4 * LK_MIB)

/* Both callbacks run on the caller's thread. Either stops the writer by returning false. */
typedef struct {
    /* The destination is the first of these that is set: memory, take, file. */
    char *memory;
    size_t memory_size;
    bool (*take)(void *context, const char *data, size_t size);
    int file;
    /* Called after each buffer's worth of output, and whenever a signal cuts a write short. */
    bool (*tick)(void *context, uint64_t written);
    void *context;
} lk_sink;

typedef struct {
    lk_engine engine;
    lk_sink sink;
    uint64_t written;
    uint64_t ticked;
    char *buffers[2];
    size_t filled; /* of buffers[0] */
    /* With a second thread, buffers[1] goes to the file while buffers[0] is filled. */
    bool overlaps;
    lk_task task;
    size_t task_size;
    lk_status task_status;
} lk_writer;

/* The writer must stay in place, and be closed whatever happens. */
void lk_writer_open(lk_writer *writer, const lk_engine *engine, const lk_sink *sink);

/* The segment's memory is no longer needed once this returns. */
bool lk_writer_put(lk_writer *writer, const lk_segment *segment, lk_status *status);

/* Sends all that is still buffered. */
bool lk_writer_finish(lk_writer *writer, lk_status *status);

void lk_writer_close(lk_writer *writer);

#endif
