/* The key of a call: bytes that are equal for two calls which torch treats alike.
 *
 * Numbers are in it by value, floats by their bits, and other objects by address. A table's
 * `interned` dict keeps those objects alive, and makes one of equal strings, devices and sizes. */
#include "python/tracing/tracing.h"

#include "python/host.h"

#include <stdint.h>
#include <string.h>

typedef struct {
    PyObject *node_type, *value_type, *fake_type, *sym_int, *sym_bool, *sym_node, *device_type;
    PyObject *dtype_type, *layout_type, *memory_format_type, *strided, *dispatch_keys;
    PyObject *node, *expr, *hint, *constant, *summation, *operands;
    PyObject *layout, *dtype, *fake_device, *fake_mode, *requires_grad, *is_symbolic, *shape;
    PyObject *stride, *storage_offset, *untyped_storage, *nbytes, *raw_repr;
} key_host;

static const lk_part key_parts[] = {
    LK_PART(key_host, node_type, TYPE),
    LK_PART(key_host, value_type, TYPE),
    LK_PART(key_host, fake_type, TYPE),
    LK_PART(key_host, sym_int, TYPE),
    LK_PART(key_host, sym_bool, TYPE),
    LK_PART(key_host, sym_node, TYPE),
    LK_PART(key_host, device_type, TYPE),
    LK_PART(key_host, dtype_type, TYPE),
    LK_PART(key_host, layout_type, TYPE),
    LK_PART(key_host, memory_format_type, TYPE),
    LK_PART(key_host, strided, OBJECT),
    LK_PART(key_host, dispatch_keys, OBJECT),
    LK_NAME(key_host, node, "node"),
    LK_NAME(key_host, expr, "_expr"),
    LK_NAME(key_host, hint, "_hint"),
    LK_NAME(key_host, constant, "constant"),
    LK_NAME(key_host, summation, "_optimized_summation"),
    LK_NAME(key_host, operands, "operands"),
    LK_NAME(key_host, layout, "layout"),
    LK_NAME(key_host, dtype, "dtype"),
    LK_NAME(key_host, fake_device, "fake_device"),
    LK_NAME(key_host, fake_mode, "fake_mode"),
    LK_NAME(key_host, requires_grad, "requires_grad"),
    LK_NAME(key_host, is_symbolic, "_has_symbolic_sizes_strides"),
    LK_NAME(key_host, shape, "shape"),
    LK_NAME(key_host, stride, "stride"),
    LK_NAME(key_host, storage_offset, "storage_offset"),
    LK_NAME(key_host, untyped_storage, "untyped_storage"),
    LK_NAME(key_host, nbytes, "nbytes"),
    LK_NAME(key_host, raw_repr, "raw_repr"),
    {0},
};
static const lk_host_kind key_kind = {"key_host", sizeof(key_host), key_parts};

enum { INLINE_WORDS = 256, INLINE_OPERANDS = 48, MAX_NESTING = 8 };

/* The functions that write to it return false with an exception set, or else with `refused` set to
 * the argument that can have no key. */
typedef struct {
    const key_host *host;
    PyObject *interned, *env, *tracked; /* borrowed; the last two may be None */
    PyObject *operands, *positions, *refused;
    uint64_t *words;
    size_t count, capacity;
    uint64_t inline_words[INLINE_WORDS];
} key_writer;

static bool put(key_writer *writer, uint64_t word) {
    if (writer->count == writer->capacity) {
        uint64_t *words = PyMem_Calloc(writer->capacity, 2 * sizeof *words);
        if (!words) {
            PyErr_NoMemory();
            return false;
        }
        memcpy(words, writer->words, writer->count * sizeof *words);
        if (writer->words != writer->inline_words) {
            PyMem_Free(writer->words);
        }
        writer->words = words;
        writer->capacity *= 2;
    }
    writer->words[writer->count++] = word;
    return true;
}

static bool put_address(key_writer *writer, const void *address) {
    return put(writer, (uint64_t)(uintptr_t)address);
}

static bool refuse(key_writer *writer, PyObject *argument) {
    writer->refused = Py_NewRef(argument);
    return false;
}

/* Writes the address of the first object that was equal to this one. */
static bool put_interned(key_writer *writer, PyObject *object) {
    const PyObject *first = PyDict_GetItemWithError(writer->interned, object);
    if (first) {
        return put_address(writer, first);
    }
    return !PyErr_Occurred() && PyDict_SetItem(writer->interned, object, object) == 0 &&
           put_address(writer, object);
}

/* The operand's place in the list of operands, or else the list's length. -1 is a failure. */
static Py_ssize_t position_of(key_writer *writer, PyObject *operand) {
    const Py_ssize_t count = PyList_Size(writer->operands);
    for (Py_ssize_t at = 0; at < count && at < INLINE_OPERANDS; at++) {
        if (PyList_GetItem(writer->operands, at) == operand) {
            return at;
        }
    }
    if (count < INLINE_OPERANDS) {
        return count;
    }
    /* A search through all the operands of a long `cat` would take quadratic time. */
    writer->positions = writer->positions ? writer->positions : PyDict_New();
    PyObject *address = writer->positions ? PyLong_FromVoidPtr(operand) : NULL;
    PyObject *next = address ? PyLong_FromSsize_t(count) : NULL;
    PyObject *position = next ? lk_call(writer->positions, "setdefault", address, next) : NULL;
    const Py_ssize_t found = position ? PyLong_AsSsize_t(position) : -1;
    Py_XDECREF(position);
    Py_XDECREF(next);
    Py_XDECREF(address);
    return found;
}

/* The key says which operands are the same object, and which sizes the tracer knows. */
static bool put_operand(key_writer *writer, PyObject *operand) {
    const Py_ssize_t position = position_of(writer, operand);
    if (position < 0 || !put(writer, (uint64_t)position)) {
        return false;
    }
    if (position < PyList_Size(writer->operands)) {
        return true;
    }
    if (writer->tracked != Py_None && lk_is_exactly(operand, writer->host->sym_node)) {
        const int is_tracked = PyDict_Contains(writer->tracked, operand);
        if (is_tracked < 0 || !put(writer, (uint64_t)is_tracked)) {
            return false;
        }
    }
    return PyList_Append(writer->operands, operand) == 0;
}

static bool put_size_fields(key_writer *writer, PyObject *size, PyObject *fields) {
    const key_host *host = writer->host;
    const PyObject *hint = PyDict_GetItem(fields, host->hint);
    PyObject *expr = PyDict_GetItem(fields, host->expr);
    if (!hint || hint == Py_None || !expr) {
        return refuse(writer, size);
    }
    return put_interned(writer, expr) &&
           put(writer, (PyDict_GetItem(fields, host->constant) != Py_None ? 1U : 0U) |
                           (PyDict_GetItem(fields, host->summation) == Py_True ? 2U : 0U));
}

static bool put_size(key_writer *writer, PyObject *size) {
    PyObject *node = PyObject_GetAttr(size, writer->host->node);
    if (node && !lk_is_exactly(node, writer->host->sym_node)) {
        Py_DECREF(node);
        return refuse(writer, size);
    }
    PyObject *fields = node ? PyObject_GenericGetDict(node, NULL) : NULL;
    const bool is_put =
        fields && put_size_fields(writer, size, fields) && put_operand(writer, node);
    Py_XDECREF(fields);
    Py_XDECREF(node);
    return is_put;
}

static bool put_argument(key_writer *writer, PyObject *argument, int depth);

/* Writes a new reference, and releases it. Null is a failure that is passed on. */
static bool put_taken(key_writer *writer, PyObject *argument) {
    const bool is_put = argument && put_argument(writer, argument, 0);
    Py_XDECREF(argument);
    return is_put;
}

static PyObject *then(PyObject *owner, PyObject *method) {
    PyObject *result = owner ? PyObject_CallMethodObjArgs(owner, method, NULL) : NULL;
    Py_XDECREF(owner);
    return result;
}

static bool put_fake(key_writer *writer, PyObject *fake) {
    const key_host *host = writer->host;
    if (!lk_answers(host->layout, fake, host->strided) ||
        !lk_answers(host->constant, fake, Py_None)) {
        return PyErr_Occurred() ? false : refuse(writer, fake);
    }
    PyObject *shape = lk_ask(host->shape, fake); /* a nested tensor has none */
    if (!shape) {
        return PyErr_Occurred() ? false : refuse(writer, fake);
    }
    PyObject *mode = put_taken(writer, shape) ? PyObject_GetAttr(fake, host->fake_mode) : NULL;
    const bool has_mode = mode && put_interned(writer, mode);
    Py_XDECREF(mode);
    return has_mode && put_operand(writer, fake) &&
           put_taken(writer, PyObject_GetAttr(fake, host->dtype)) &&
           put_taken(writer, PyObject_GetAttr(fake, host->fake_device)) &&
           put_taken(writer, PyObject_GetAttr(fake, host->requires_grad)) &&
           put_taken(writer, PyObject_GetAttr(fake, host->is_symbolic)) &&
           put_taken(writer, then(PyObject_CallFunctionObjArgs(host->dispatch_keys, fake, NULL),
                                  host->raw_repr)) &&
           put_taken(writer, then(Py_NewRef(fake), host->stride)) &&
           put_taken(writer, then(Py_NewRef(fake), host->storage_offset)) &&
           put_taken(writer, then(then(Py_NewRef(fake), host->untyped_storage), host->nbytes));
}

/* A value gives its layout and then its operands, or nothing if it can have no key. */
static bool put_value(key_writer *writer, PyObject *value) {
    PyObject *parts = then(Py_NewRef(value), writer->host->operands);
    if (!parts) {
        return false;
    }
    const Py_ssize_t count = PyTuple_Check(parts) ? PyTuple_Size(parts) : 0;
    bool is_put = count ? put_address(writer, PyTuple_GetItem(parts, 0)) : refuse(writer, value);
    for (Py_ssize_t at = 1; is_put && at < count; at++) {
        is_put = put_operand(writer, PyTuple_GetItem(parts, at));
    }
    Py_DECREF(parts);
    return is_put;
}

static bool put_items(key_writer *writer, PyObject *sequence, int depth) {
    if (depth > MAX_NESTING) {
        return refuse(writer, sequence);
    }
    PyObject *items = PyDict_Check(sequence) ? PyDict_Items(sequence) : Py_NewRef(sequence);
    const Py_ssize_t count = items ? PySequence_Size(items) : -1;
    bool is_put = count >= 0 && put(writer, (uint64_t)count);
    for (Py_ssize_t at = 0; is_put && at < count; at++) {
        PyObject *item = PySequence_GetItem(items, at);
        is_put = item && put_argument(writer, item, depth + 1);
        Py_XDECREF(item);
    }
    Py_XDECREF(items);
    return is_put;
}

static bool put_number(key_writer *writer, PyObject *number) {
    if (PyFloat_CheckExact(number)) {
        const double real = PyFloat_AsDouble(number);
        uint64_t bits = 0;
        memcpy(&bits, &real, sizeof bits);
        return put(writer, bits);
    }
    int overflow = 0;
    const int64_t whole = PyLong_AsLongLongAndOverflow(number, &overflow);
    return put(writer, (uint64_t)overflow) &&
           (overflow ? put_interned(writer, number) : put(writer, (uint64_t)whole));
}

static bool put_argument(key_writer *writer, PyObject *argument, int depth) {
    const key_host *host = writer->host;
    const PyObject *type = (PyObject *)Py_TYPE(argument);
    if (type == host->node_type && writer->env != Py_None) {
        PyObject *result =
            depth > MAX_NESTING ? Py_NewRef(Py_Ellipsis) : PyObject_GetItem(writer->env, argument);
        const bool is_put = result && put_argument(writer, result, depth + 1);
        Py_XDECREF(result);
        return is_put;
    }
    if (!put_address(writer, type)) {
        return false;
    }
    if (PyLong_CheckExact(argument) || PyFloat_CheckExact(argument)) {
        return put_number(writer, argument);
    }
    if (argument == Py_None || PyBool_Check(argument) || type == host->dtype_type ||
        type == host->layout_type || type == host->memory_format_type) {
        return put_address(writer, argument); /* each of these exists once */
    }
    if (type == host->sym_int || type == host->sym_bool) {
        return put_size(writer, argument);
    }
    if (PyTuple_Check(argument) || PyList_Check(argument) || PyDict_Check(argument)) {
        return put_items(writer, argument, depth);
    }
    if (type == (writer->env == Py_None ? host->fake_type : host->value_type)) {
        return writer->env == Py_None ? put_fake(writer, argument) : put_value(writer, argument);
    }
    if (PyUnicode_CheckExact(argument) || type == host->device_type) {
        return put_interned(writer, argument);
    }
    return refuse(writer, argument);
}

static PyObject *call_key(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *capsule = NULL;
    PyObject *arguments = NULL;
    key_writer writer;
    if (!PyArg_ParseTuple(args, "OO!OOO:call_key", &capsule, &PyDict_Type, &writer.interned,
                          &arguments, &writer.env, &writer.tracked)) {
        return NULL;
    }
    if (writer.tracked != Py_None && !PyDict_Check(writer.tracked)) {
        return PyErr_Format(PyExc_TypeError, "the tracked sizes must be a dict or None");
    }
    writer.host = lk_host_open(&key_kind, capsule);
    writer.operands = writer.host ? PyList_New(0) : NULL;
    writer.positions = writer.refused = NULL;
    writer.words = writer.inline_words;
    writer.count = 0;
    writer.capacity = INLINE_WORDS;
    PyObject *result = NULL;
    if (writer.operands && put_argument(&writer, arguments, 0)) {
        result = Py_BuildValue("y#O", (const char *)writer.words,
                               (Py_ssize_t)(writer.count * sizeof *writer.words), writer.operands);
    } else if (writer.refused) {
        result = Py_BuildValue("O[O]", Py_None, writer.refused);
    }
    Py_XDECREF(writer.refused);
    Py_XDECREF(writer.positions);
    Py_XDECREF(writer.operands);
    if (writer.words != writer.inline_words) {
        PyMem_Free(writer.words);
    }
    return result;
}

static PyObject *make_host(PyObject *module, PyObject *entries) {
    (void)module;
    return lk_host_new(&key_kind, entries);
}

static PyMethodDef functions[] = {
    {"key_host", make_host, METH_O, NULL},
    {"call_key", call_key, METH_VARARGS, NULL},
    {0},
};

bool lk_add_keys(PyObject *module) { return PyModule_AddFunctions(module, functions) == 0; }
