/* Sends segments to a file, a callback or memory, through buffers of a fixed size.
 *
 * A large segment is cut into pieces. Each lane, which is a thread with a buffer, reads a piece and
 * writes it while it is still in that core's cache. The lanes write in turn, so the file only ever
 * grows at its end: some network file systems allow nothing else. */
#ifndef LK_STREAM_WRITER_H
#define LK_STREAM_WRITER_H

#include "core/sizes.h"
#include "core/thread.h"
#include "stream/segment.h"

#define LK_WRITER_BUFFER (4 * LK_MIB)

/* The most lanes. Only one writes at a time, and this many keep the file busy. */
#define LK_WRITER_LANES 4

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
    struct lk_writer *writer;
    char *memory;
    char *buffer; /* within memory, on a cache line */
    size_t filled;
    uint64_t start; /* where in the output the buffer belongs */
    lk_task task;
} lk_lane;

typedef struct lk_writer {
    lk_engine engine; /* of each lane */
    lk_sink sink;
    int64_t process; /* that opened the writer */
    uint64_t queued; /* the size of all earlier segments */
    uint64_t ticked;
    lk_lane lanes[LK_WRITER_LANES]; /* the first is the caller's */
    size_t lanes_to_start;

    lk_monitor monitor; /* guards all that follows */
    uint64_t written;
    const lk_segment *segment; /* while it has pieces that no lane has taken */
    size_t taken;
    size_t readers;
    bool is_over;
    lk_status failure;
    uint64_t failed_at;
} lk_writer;

/* The writer must stay in place, and be closed whatever happens. After a failure, only close it. */
void lk_writer_open(lk_writer *writer, const lk_engine *engine, const lk_sink *sink);

/* Whether putting this segment only copies it, with no wait for a file or a callback. */
bool lk_writer_only_copies(const lk_writer *writer, const lk_segment *segment);

/* Adds a segment to the output. Its memory is no longer needed once this returns. */
bool lk_writer_put(lk_writer *writer, const lk_segment *segment, lk_status *status);

/* Sends all that is still buffered. */
bool lk_writer_finish(lk_writer *writer, lk_status *status);

void lk_writer_close(lk_writer *writer);

#endif
