#include "bindings/bindings.h"

#include "core/buffer.h"
#include "core/file.h"
#include "stream/writer.h"

/* A segment, and the buffer that it may hold. The caller keeps its Python object alive. */
typedef struct {
    lk_segment segment;
    Py_buffer buffer;
} held_segment;

static bool parse_packed(PyObject *tuple, lk_segment *segment, lk_status *status) {
    PyObject *array;
    Py_ssize_t bits;
    PyObject *numbers[3];
    if (!PyArg_ParseTuple(tuple, "O!nO!O!O!:Packed", &PyArray_Type, &array, &bits, &PyLong_Type,
                          &numbers[0], &PyLong_Type, &numbers[1], &PyLong_Type, &numbers[2])) {
        return false;
    }
    PyArrayObject *items = (PyArrayObject *)array;
    if (!(PyArray_ISINTEGER(items) || PyArray_ISBOOL(items)) || !PyArray_ISNOTSWAPPED(items)) {
        PyErr_Format(PyExc_TypeError, "only integers in native byte order can be packed, not %R",
                     (PyObject *)PyArray_DESCR(items));
        return false;
    }
    const lk_packing packing = {.is_signed = PyArray_ISSIGNED(items),
                                .bits = (size_t)bits,
                                .low = PyLong_AsLongLong(numbers[0]),
                                .high = PyLong_AsLongLong(numbers[1]),
                                .bias = PyLong_AsLongLong(numbers[2])};
    return !PyErr_Occurred() && lk_view_of_array(array, &segment->view) &&
           lk_segment_of_view(segment, &packing, status);
}

static bool parse_file_range(PyObject *tuple, lk_segment *segment) {
    int file;
    Py_ssize_t offset;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(tuple, "inn:FileRange", &file, &offset, &size)) {
        return false;
    }
    if (offset < 0 || size < 0) {
        PyErr_SetString(PyExc_ValueError, "a file range has a negative offset or size");
        return false;
    }
    lk_segment_of_file(segment, file, (uint64_t)offset, (size_t)size);
    return true;
}

/* Reads a Python object as a segment. Returns false with an exception set. The caller releases
 * `held->buffer` either way. */
static bool hold_segment(PyObject *object, held_segment *held) {
    lk_segment *segment = &held->segment;
    lk_status status = {.code = LK_STOPPED};
    held->buffer.obj = NULL;
    bool ok;
    if (PyArray_Check(object)) {
        ok = lk_view_of_array(object, &segment->view) && lk_segment_of_view(segment, NULL, &status);
    } else if (PyTuple_Check(object)) {
        ok = PyTuple_Size(object) == 3 ? parse_file_range(object, segment)
                                       : parse_packed(object, segment, &status);
    } else {
        ok = PyObject_GetBuffer(object, &held->buffer, PyBUF_SIMPLE) == 0 &&
             lk_segment_of_bytes(segment, held->buffer.buf, (size_t)held->buffer.len, &status);
    }
    if (!ok) {
        lk_raise(&status);
    }
    return ok;
}

static PyObject *segment_size(PyObject *module, PyObject *object) {
    (void)module;
    held_segment held;
    PyObject *size = hold_segment(object, &held) ? PyLong_FromSize_t(held.segment.size) : NULL;
    PyBuffer_Release(&held.buffer);
    return size;
}

typedef struct {
    PyObject *write;
    PyObject *progress;
    PyThreadState *thread; /* set while the GIL is released */
} callbacks;

/* Calls function(argument) and takes the argument's reference. */
static bool call(PyObject *function, PyObject *argument) {
    PyObject *result = argument ? PyObject_CallFunctionObjArgs(function, argument, NULL) : NULL;
    Py_XDECREF(argument);
    Py_XDECREF(result);
    return result != NULL;
}

static void release_gil_again(callbacks *python) {
    python->thread = python->thread ? PyEval_SaveThread() : NULL;
}

/* Passes output to the Python callback. It gets a copy, since it may keep what it is given. */
static bool take(void *context, const char *data, size_t size) {
    callbacks *python = context;
    lk_restore_gil(python->thread);
    bool ok = call(python->write, PyBytes_FromStringAndSize(data, (Py_ssize_t)size));
    release_gil_again(python);
    return ok;
}

static bool tick(void *context, uint64_t written) {
    callbacks *python = context;
    lk_restore_gil(python->thread);
    bool ok =
        PyErr_CheckSignals() == 0 && (python->progress == Py_None ||
                                      call(python->progress, PyLong_FromUnsignedLongLong(written)));
    release_gil_again(python);
    return ok;
}

static bool put_object(lk_writer *writer, PyObject *object, lk_status *status) {
    callbacks *python = writer->sink.context;
    held_segment held;
    bool ok = hold_segment(object, &held);
    if (ok) {
        /* Even a small segment can wait for the file, if it fills the buffer. The GIL is released
         * then. */
        const bool only_copies = lk_writer_only_copies(writer, &held.segment);
        python->thread = lk_release_gil_for(only_copies ? held.segment.size : SIZE_MAX);
        ok = lk_writer_put(writer, &held.segment, status);
        lk_restore_gil(python->thread);
    }
    PyBuffer_Release(&held.buffer);
    return ok;
}

/* Takes segments one at a time, so that a generator need hold only one. Returns the bytes written.
 */
static PyObject *write_segments(const lk_engine *engine, const lk_sink *sink, PyObject *segments) {
    PyObject *iterator = PyObject_GetIter(segments);
    if (!iterator) {
        return NULL;
    }
    lk_writer writer;
    lk_writer_open(&writer, engine, sink);
    lk_status status = {.code = LK_STOPPED};
    bool ok = true;
    while (ok) {
        PyObject *object = PyIter_Next(iterator);
        ok = object && put_object(&writer, object, &status);
        Py_XDECREF(object);
    }
    ok = status.code == LK_STOPPED && !PyErr_Occurred();
    callbacks *python = sink->context;
    python->thread = PyEval_SaveThread();
    ok = ok && lk_writer_finish(&writer, &status);
    lk_writer_close(&writer);
    PyEval_RestoreThread(python->thread);
    Py_DECREF(iterator);
    return ok ? PyLong_FromUnsignedLongLong(writer.written) : lk_raise(&status);
}

static PyObject *write_stream(PyObject *module, PyObject *args) {
    PyObject *segments;
    Py_ssize_t threads;
    callbacks python = {0};
    if (!PyArg_ParseTuple(args, "OOOn:write", &python.write, &segments, &python.progress,
                          &threads)) {
        return NULL;
    }
    lk_sink sink = {.tick = tick, .context = &python};
    if (PyCallable_Check(python.write)) {
        sink.take = take;
    } else if (!PyArg_Parse(python.write, "i", &sink.file)) {
        return NULL;
    }
    const lk_engine engine = lk_engine_of(module, threads);
    return write_segments(&engine, &sink, segments);
}

static PyObject *reserve(PyObject *module, PyObject *args) {
    (void)module;
    int file;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "in:reserve", &file, &size)) {
        return NULL;
    }
    PyThreadState *thread = PyEval_SaveThread();
    lk_file_reserve(file, (size_t)size);
    PyEval_RestoreThread(thread);
    return Py_NewRef(Py_None);
}

static PyObject *join(PyObject *module, PyObject *args) {
    PyObject *segments;
    Py_ssize_t size;
    Py_ssize_t threads;
    if (!PyArg_ParseTuple(args, "Onn:join", &segments, &size, &threads)) {
        return NULL;
    }
    if (size < 0) {
        PyErr_SetString(PyExc_ValueError, "the size is negative");
        return NULL;
    }
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, size);
    if (!bytes) {
        return NULL;
    }
    callbacks python = {.progress = Py_None};
    const lk_sink sink = {.memory = PyBytes_AsString(bytes),
                          .memory_size = (size_t)size,
                          .tick = tick,
                          .context = &python};
    lk_prefer_huge_pages(sink.memory, sink.memory_size);
    const lk_engine engine = lk_engine_of(module, threads);
    PyObject *written = write_segments(&engine, &sink, segments);
    if (written && PyLong_AsSsize_t(written) != size) {
        PyErr_SetString(PyExc_ValueError, "the segments are smaller than their destination");
    }
    if (PyErr_Occurred()) {
        Py_CLEAR(bytes);
    }
    Py_XDECREF(written);
    return bytes;
}

int lk_add_stream_area(PyObject *module) {
    static PyMethodDef functions[] = {
        {"segment_size", segment_size, METH_O, NULL},
        {"write", write_stream, METH_VARARGS, NULL},
        {"reserve", reserve, METH_VARARGS, NULL},
        {"join", join, METH_VARARGS, NULL},
        {NULL, NULL, 0, NULL},
    };
    return PyModule_AddFunctions(module, functions);
}
