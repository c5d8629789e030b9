#include "stream/writer.h"

#include <stdlib.h>

#include "core/buffer.h"
#include "core/file.h"

/* From this size on, bytes that are already in order skip the buffer. */
#define DIRECT_WRITE (128 * LK_KIB)

/* The size of a piece, which fits in a core's own cache. */
#define PIECE (512 * LK_KIB)

/* A smaller output gets no more threads: it is written before one would have started. */
#define SHARED_OUTPUT (2 * LK_MIB)

/* Output to memory needs no buffer. It is cut into pieces only so that the sink can stop the
 * work. */
#define MEMORY_PIECE (64 * LK_MIB)

void lk_writer_open(lk_writer *writer, const lk_engine *engine, const lk_sink *sink) {
    *writer = (lk_writer){.engine = *engine, .sink = *sink, .monitor = LK_MONITOR_INITIALIZER};
    writer->process = lk_process_id();
    for (size_t index = 0; index < LK_WRITER_LANES; index++) {
        writer->lanes[index].writer = writer;
    }
    /* A write to a pipe can block for ever, so it stays on the thread that gets the signals. */
    if (engine->threads > 1 && !sink->memory && !sink->take && lk_file_is_regular(sink->file)) {
        writer->lanes_to_start = lk_min(engine->threads, LK_WRITER_LANES) - 1;
        writer->engine.threads /= writer->lanes_to_start + 1;
    }
}

static bool is_callers(const lk_lane *lane) { return lane == lane->writer->lanes; }

/* Ends the work of every lane. Of several failures, the first in the output is the one reported. */
static bool fail(const lk_lane *lane, const lk_status *status) {
    lk_writer *writer = lane->writer;
    lk_monitor_enter(&writer->monitor);
    if (writer->failure.code == LK_OK || lane->start < writer->failed_at) {
        writer->failure = *status;
        writer->failed_at = lane->start;
    }
    writer->is_over = true;
    lk_monitor_leave_changed(&writer->monitor);
    return false;
}

/* Stops the writer because a callback asked. Its error is reported, whatever other lanes have
 * failed with. */
static bool stop(lk_writer *writer) {
    lk_monitor_enter(&writer->monitor);
    lk_status_set(&writer->failure, LK_STOPPED, "stopped");
    writer->failed_at = 0;
    writer->is_over = true;
    lk_monitor_leave_changed(&writer->monitor);
    return false;
}

/* Fails the writer if we are in a forked child, as a callback can bring about. The child shares the
 * file with its parent and lacks the other lanes' threads, so it must not write or wait. */
static bool end_if_forked(lk_writer *writer) {
    if (writer->sink.memory || writer->sink.take || writer->process == lk_process_id()) {
        return false;
    }
    writer->monitor = (lk_monitor)LK_MONITOR_INITIALIZER;
    writer->readers = 0;
    for (size_t index = 0; index < LK_WRITER_LANES; index++) {
        writer->lanes[index].task.running = false;
    }
    lk_status_set(&writer->failure, LK_INVALID, "a forked child cannot finish its parent's write");
    writer->failed_at = 0;
    writer->is_over = true;
    return true;
}

static bool tick(lk_writer *writer, uint64_t written) {
    writer->ticked = written;
    const bool may_go_on = !writer->sink.tick || writer->sink.tick(writer->sink.context, written);
    const bool is_forked = end_if_forked(writer);
    return may_go_on ? !is_forked : stop(writer);
}

/* Hands the turn on, if this was the end of the lane's piece. */
static bool advance(lk_lane *lane, size_t size, bool was_cut_short) {
    lk_writer *writer = lane->writer;
    lane->start += size;
    lk_monitor_enter(&writer->monitor);
    writer->written = lane->start;
    lk_monitor_leave_changed(&writer->monitor);
    if (is_callers(lane) && (was_cut_short || lane->start - writer->ticked >= LK_WRITER_BUFFER)) {
        return tick(writer, lane->start);
    }
    return true;
}

static bool await_turn(const lk_lane *lane) {
    lk_writer *writer = lane->writer;
    lk_monitor_enter(&writer->monitor);
    for (size_t tries = 0; !writer->is_over && writer->written != lane->start; tries++) {
        lk_monitor_wait(&writer->monitor, tries);
    }
    const bool has_turn = !writer->is_over;
    lk_monitor_leave(&writer->monitor);
    return has_turn;
}

static bool send_in_turn(lk_lane *lane, const char *data, size_t size) {
    const lk_sink *sink = &lane->writer->sink;
    if (size > 0 && !await_turn(lane)) {
        return false;
    }
    size_t count;
    for (size_t done = 0; done < size; done += count) {
        const size_t wanted = lk_min(size - done, LK_WRITER_BUFFER);
        count = wanted;
        lk_status status;
        bool sent = sink->take
                        ? sink->take(sink->context, data + done, wanted) || stop(lane->writer)
                        : lk_file_write(sink->file, data + done, wanted, &count, &status) ||
                              fail(lane, &status);
        if (!sent || !advance(lane, count, count < wanted)) {
            return false;
        }
    }
    return true;
}

static bool flush(lk_lane *lane) {
    const size_t size = lane->filled;
    lane->filled = 0;
    return send_in_turn(lane, lane->buffer, size);
}

static bool fill(lk_lane *lane, const lk_segment *segment, size_t offset, size_t size) {
    lk_status status;
    if (!lane->memory) {
        lane->memory = lk_allocate(LK_WRITER_BUFFER + LK_CACHE_LINE, 1, &status);
        if (!lane->memory) {
            return fail(lane, &status);
        }
        lane->buffer = lk_next_cache_line(lane->memory);
    }
    if (!lk_segment_read(&lane->writer->engine, segment, offset, size, lane->buffer + lane->filled,
                         &status)) {
        return fail(lane, &status);
    }
    lane->filled += size;
    return true;
}

/* Reads the next piece of the shared segment into an empty lane. False if there is none: the
 * caller's lane returns at once, and the others wait for the next segment. */
static bool take_piece(lk_lane *lane, bool *is_last) {
    lk_writer *writer = lane->writer;
    lk_monitor_enter(&writer->monitor);
    for (size_t tries = 0; !writer->is_over && !writer->segment && !is_callers(lane); tries++) {
        lk_monitor_wait(&writer->monitor, tries);
    }
    const lk_segment *segment = writer->segment;
    if (writer->is_over || !segment) {
        lk_monitor_leave(&writer->monitor);
        return false;
    }
    const size_t offset = writer->taken;
    const size_t room = lk_min(lk_max(lk_segment_least_piece(segment), PIECE), LK_WRITER_BUFFER);
    const size_t size = lk_segment_next_piece(segment, offset, room);
    lane->start = writer->queued + offset;
    writer->taken += size;
    *is_last = writer->taken == segment->size;
    writer->segment = *is_last ? NULL : segment;
    writer->readers++;
    lk_monitor_leave(&writer->monitor);

    const bool is_read = fill(lane, segment, offset, size);

    lk_monitor_enter(&writer->monitor);
    writer->readers--;
    lk_monitor_leave_changed(&writer->monitor);
    return is_read;
}

static void run_lane(void *lane) {
    bool is_last;
    while (take_piece(lane, &is_last) && flush(lane)) {
    }
}

static void put_in_pieces(lk_writer *writer, const lk_segment *segment) {
    lk_monitor_enter(&writer->monitor);
    writer->segment = segment;
    writer->taken = 0;
    lk_monitor_leave_changed(&writer->monitor);
    while (writer->lanes_to_start > 0 && writer->queued + segment->size >= SHARED_OUTPUT) {
        lk_lane *lane = &writer->lanes[writer->lanes_to_start--];
        /* If the system has no thread to give, the other lanes take its pieces. */
        (void)lk_task_start(&lane->task, run_lane, lane);
    }
    /* The last piece stays in the buffer, to be written while others read the next segment. */
    bool is_last = false;
    while (!is_last && flush(writer->lanes) && take_piece(writer->lanes, &is_last)) {
    }
    lk_monitor_enter(&writer->monitor);
    for (size_t tries = 0; writer->readers > 0; tries++) {
        lk_monitor_wait(&writer->monitor, tries);
    }
    lk_monitor_leave(&writer->monitor);
}

static bool put_in_memory(lk_writer *writer, const lk_segment *segment) {
    lk_lane *lane = writer->lanes;
    lk_status status;
    if (segment->size > writer->sink.memory_size - lane->start) {
        lk_status_set(&status, LK_INVALID, "the segments are larger than their destination");
        return fail(lane, &status);
    }
    size_t piece;
    for (size_t offset = 0; offset < segment->size; offset += piece) {
        piece = lk_segment_next_piece(segment, offset, MEMORY_PIECE);
        piece = piece ? piece : segment->size - offset;
        if (!lk_segment_read(&writer->engine, segment, offset, piece,
                             writer->sink.memory + lane->start, &status)) {
            return fail(lane, &status);
        }
        if (!advance(lane, piece, false)) {
            return false;
        }
    }
    return true;
}

static const char *direct_bytes(const lk_segment *segment) {
    return segment->size >= DIRECT_WRITE ? lk_segment_memory(segment) : NULL;
}

bool lk_writer_only_copies(const lk_writer *writer, const lk_segment *segment) {
    return writer->sink.memory ||
           (!direct_bytes(segment) && writer->lanes->filled + segment->size <= PIECE);
}

/* Returns false, with the cause in `status`, if any lane has failed. */
static bool is_sound(lk_writer *writer, lk_status *status) {
    lk_monitor_enter(&writer->monitor);
    const bool has_failed = writer->is_over;
    if (has_failed) {
        *status = writer->failure;
    }
    lk_monitor_leave(&writer->monitor);
    return !has_failed;
}

/* Moves the caller's lane past the pieces that other lanes hold. */
static bool start_afresh(lk_writer *writer) {
    const bool is_flushed = flush(writer->lanes);
    writer->lanes->start = writer->queued;
    return is_flushed;
}

bool lk_writer_put(lk_writer *writer, const lk_segment *segment, lk_status *status) {
    if (end_if_forked(writer)) {
        return is_sound(writer, status);
    }
    lk_lane *lane = writer->lanes;
    const char *bytes = direct_bytes(segment);
    if (writer->sink.memory) {
        (void)put_in_memory(writer, segment);
    } else if (bytes) {
        (void)(start_afresh(writer) && send_in_turn(lane, bytes, segment->size));
    } else if (segment->size <= PIECE) {
        const bool appends = lane->filled > 0 && lane->filled + segment->size <= PIECE;
        (void)((appends || start_afresh(writer)) && fill(lane, segment, 0, segment->size));
    } else if (lk_segment_next_piece(segment, 0, LK_WRITER_BUFFER) == 0) {
        return LK_FAIL(status, LK_INVALID, "an item is larger than the writer's buffer");
    } else {
        put_in_pieces(writer, segment);
    }
    writer->queued += segment->size;
    return is_sound(writer, status);
}

bool lk_writer_finish(lk_writer *writer, lk_status *status) {
    (void)(!end_if_forked(writer) && start_afresh(writer) && await_turn(writer->lanes) &&
           tick(writer, writer->queued));
    return is_sound(writer, status);
}

void lk_writer_close(lk_writer *writer) {
    (void)end_if_forked(writer);
    lk_monitor_enter(&writer->monitor);
    writer->is_over = true;
    lk_monitor_leave_changed(&writer->monitor);
    for (size_t index = 0; index < LK_WRITER_LANES; index++) {
        lk_task_wait(&writer->lanes[index].task);
        free(writer->lanes[index].memory);
    }
    lk_monitor_destroy(&writer->monitor);
}
