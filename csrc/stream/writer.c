#include "stream/writer.h"

#include <stdlib.h>

#include "core/buffer.h"
#include "core/file.h"

/* From this size on, bytes that are already in order skip the buffer. */
#define DIRECT_WRITE (128 * LK_KIB)

/* Memory needs no buffer, and is cut into pieces only so that the sink can stop the work. */
#define MEMORY_PIECE (64 * LK_MIB)

void lk_writer_open(lk_writer *writer, const lk_engine *engine, const lk_sink *sink) {
    *writer = (lk_writer){.engine = *engine, .sink = *sink};
    /* A write to a pipe can block for ever, so it stays on the thread that gets the signals. */
    writer->overlaps =
        engine->threads > 1 && !sink->memory && !sink->take && lk_file_is_regular(sink->file);
    writer->engine.threads -= writer->overlaps;
}

static bool stopped(lk_status *status) { return LK_FAIL(status, LK_STOPPED, "stopped"); }

static bool tick(lk_writer *writer, lk_status *status) {
    writer->ticked = writer->written;
    return !writer->sink.tick || writer->sink.tick(writer->sink.context, writer->written) ||
           stopped(status);
}

static bool advance(lk_writer *writer, size_t size, lk_status *status) {
    writer->written += size;
    return writer->written - writer->ticked < LK_WRITER_BUFFER || tick(writer, status);
}

static void write_in_background(void *context) {
    lk_writer *writer = context;
    size_t count;
    for (size_t done = 0; done < writer->task_size; done += count) {
        if (!lk_file_write(writer->sink.file, writer->buffers[1] + done, writer->task_size - done,
                           &count, &writer->task_status)) {
            return;
        }
    }
}

static bool finish_background(lk_writer *writer, lk_status *status) {
    lk_task_wait(&writer->task);
    if (writer->task_status.code != LK_OK) {
        *status = writer->task_status;
        return false;
    }
    const size_t size = writer->task_size;
    writer->task_size = 0;
    return advance(writer, size, status);
}

static bool send_now(lk_writer *writer, const char *data, size_t size, lk_status *status) {
    const lk_sink *sink = &writer->sink;
    if (!finish_background(writer, status)) {
        return false;
    }
    size_t count;
    for (size_t done = 0; done < size; done += count) {
        const size_t wanted = lk_min(size - done, LK_WRITER_BUFFER);
        count = wanted;
        bool sent = sink->take ? sink->take(sink->context, data + done, wanted) || stopped(status)
                               : lk_file_write(sink->file, data + done, wanted, &count, status);
        if (!sent || !advance(writer, count, status) || (count < wanted && !tick(writer, status))) {
            return false;
        }
    }
    return true;
}

static bool send_buffer_now(lk_writer *writer, lk_status *status) {
    const size_t size = writer->filled;
    writer->filled = 0;
    return send_now(writer, writer->buffers[0], size, status);
}

static bool send_buffer(lk_writer *writer, lk_status *status) {
    if (!writer->overlaps) {
        return send_buffer_now(writer, status);
    }
    if (!finish_background(writer, status)) {
        return false;
    }
    char *spare = writer->buffers[1];
    writer->buffers[1] = writer->buffers[0];
    writer->buffers[0] = spare;
    writer->task_size = writer->filled;
    writer->filled = 0;
    lk_task_start(&writer->task, write_in_background, writer);
    return true;
}

static bool put_in_buffers(lk_writer *writer, const lk_segment *segment, lk_status *status) {
    for (size_t offset = 0; offset < segment->size;) {
        const size_t room = LK_WRITER_BUFFER - writer->filled;
        const size_t piece = lk_segment_next_piece(segment, offset, room);
        const bool is_last = offset + piece == segment->size;
        if (piece == 0 && writer->filled == 0) {
            return LK_FAIL(status, LK_INVALID, "an item is larger than the writer's buffer");
        }
        /* A thin slice of a transpose reads far more than it writes, so wait for more room. */
        if (!is_last && (piece == 0 || room < LK_WRITER_BUFFER / 2)) {
            if (!send_buffer(writer, status)) {
                return false;
            }
            continue;
        }
        if (!writer->buffers[0]) {
            writer->buffers[0] = lk_allocate(LK_WRITER_BUFFER, 1, status);
        }
        if (!writer->buffers[0] || !lk_segment_read(&writer->engine, segment, offset, piece,
                                                    writer->buffers[0] + writer->filled, status)) {
            return false;
        }
        writer->filled += piece;
        offset += piece;
    }
    return true;
}

static bool put_in_memory(lk_writer *writer, const lk_segment *segment, lk_status *status) {
    if (segment->size > writer->sink.memory_size - writer->written) {
        return LK_FAIL(status, LK_INVALID, "the segments are larger than their destination");
    }
    size_t piece;
    for (size_t offset = 0; offset < segment->size; offset += piece) {
        piece = lk_segment_next_piece(segment, offset, MEMORY_PIECE);
        piece = piece ? piece : segment->size - offset;
        if (!lk_segment_read(&writer->engine, segment, offset, piece,
                             writer->sink.memory + writer->written, status) ||
            !advance(writer, piece, status)) {
            return false;
        }
    }
    return true;
}

bool lk_writer_put(lk_writer *writer, const lk_segment *segment, lk_status *status) {
    if (writer->sink.memory) {
        return put_in_memory(writer, segment, status);
    }
    const char *memory = lk_segment_memory(segment);
    if (memory && segment->size >= DIRECT_WRITE) {
        return send_buffer_now(writer, status) && send_now(writer, memory, segment->size, status);
    }
    return put_in_buffers(writer, segment, status);
}

bool lk_writer_finish(lk_writer *writer, lk_status *status) {
    return send_buffer_now(writer, status) && tick(writer, status);
}

void lk_writer_close(lk_writer *writer) {
    lk_task_wait(&writer->task);
    free(writer->buffers[0]);
    free(writer->buffers[1]);
}
