#include "python/host.h"

static PyObject **slot_of(void *host, const lk_part *part) {
    return (PyObject **)((char *)host + part->offset);
}

static void release(PyObject *capsule) {
    const lk_host_kind *kind = PyCapsule_GetContext(capsule);
    void *host = PyCapsule_GetPointer(capsule, kind->maker);
    for (const lk_part *part = kind->parts; part->name; part++) {
        Py_XDECREF(*slot_of(host, part));
    }
    PyMem_Free(host);
}

static PyObject *read_part(const lk_host_kind *kind, const lk_part *part, PyObject *entries) {
    if (part->kind == LK_PART_NAME) {
        return PyUnicode_InternFromString(part->name);
    }
    PyObject *found = PyMapping_GetItemString(entries, part->name);
    if (found && part->kind == LK_PART_TYPE && !PyType_Check(found)) {
        Py_DECREF(found);
        return PyErr_Format(PyExc_TypeError, "%s: %s must be a class", kind->maker, part->name);
    }
    return found;
}

PyObject *lk_host_new(const lk_host_kind *kind, PyObject *entries) {
    void *host = PyMem_Calloc(1, kind->size);
    if (!host) {
        return PyErr_NoMemory();
    }
    PyObject *capsule = PyCapsule_New(host, kind->maker, release);
    if (!capsule) {
        PyMem_Free(host);
        return NULL;
    }
    PyCapsule_SetContext(capsule, (void *)kind);
    for (const lk_part *part = kind->parts; part->name; part++) {
        *slot_of(host, part) = read_part(kind, part, entries);
        if (!*slot_of(host, part)) {
            Py_DECREF(capsule);
            return NULL;
        }
    }
    return capsule;
}

const void *lk_host_open(const lk_host_kind *kind, PyObject *capsule) {
    if (!PyCapsule_IsValid(capsule, kind->maker)) {
        PyErr_Format(PyExc_TypeError, "the host must come from %s", kind->maker);
        return NULL;
    }
    return PyCapsule_GetPointer(capsule, kind->maker);
}
