#include "bindings/map_private.h"

#include <stdlib.h>

/* A leaf, or the base that a leaf is a view of. It owns both objects. */
typedef struct {
    PyObject *storage;
    PyObject *tensor;
    Py_ssize_t leaf; /* its index, or BASE */
} holder;

enum { BASE = -1 };
/* From its column, from the list of leaves and from its holder. */
enum { LEAF_REFERENCES = 3 };

typedef struct {
    const lk_map_host *host;
    Py_ssize_t pin;
    holder *holders;
    Py_ssize_t count;
} census;

/* What torch will not tell, such as a sparse tensor's storage, only makes a leaf not private. */
static PyObject *ask(const census *all, int field, PyObject *object) {
    if (!object || PyErr_Occurred()) {
        return NULL;
    }
    PyObject *question = all->host->fields[field];
    PyObject *answer = PyUnicode_CheckExact(question)
                           ? PyObject_GetAttr(object, question)
                           : PyObject_CallFunctionObjArgs(question, object, NULL);
    if (!answer && PyErr_ExceptionMatches(PyExc_Exception)) {
        PyErr_Clear();
    }
    return answer;
}

/* Negative if unknown. */
static Py_ssize_t ask_number(const census *all, int field, PyObject *object) {
    PyObject *answer = ask(all, field, object);
    const Py_ssize_t number = answer ? PyLong_AsSsize_t(answer) : -1;
    Py_XDECREF(answer);
    return number;
}

static void add_holder(census *all, PyObject *tensor, Py_ssize_t leaf) {
    const bool is_plain = tensor && Py_IS_TYPE(tensor, all->host->types.tensor);
    PyObject *storage = is_plain ? ask(all, LK_HOST_STORAGE, tensor) : NULL;
    if (storage) {
        all->holders[all->count++] = (holder){storage, Py_NewRef(tensor), leaf};
    }
}

static int by_address(const void *left, const void *right) {
    const holder *a = left;
    const holder *b = right;
    const bool share = a->storage == b->storage;
    const uintptr_t first = (uintptr_t)(share ? a->tensor : a->storage);
    const uintptr_t second = (uintptr_t)(share ? b->tensor : b->storage);
    return (first > second) - (first < second);
}

/* Leaves the holders of one storage side by side, and among them those of one tensor. */
static void gather(census *all, PyObject *leaves, Py_ssize_t size) {
    for (Py_ssize_t index = 0; index < size; index++) {
        add_holder(all, PyList_GetItem(leaves, index), index);
    }
    const Py_ssize_t count = all->count;
    qsort(all->holders, (size_t)count, sizeof(holder), by_address);
    for (Py_ssize_t index = 0; index < count; index++) {
        PyObject *tensor = all->holders[index].tensor;
        if (index == 0 || tensor != all->holders[index - 1].tensor) {
            PyObject *base = ask(all, LK_HOST_BASE, tensor);
            add_holder(all, base, BASE);
            Py_XDECREF(base);
        }
    }
    if (all->count > count) {
        qsort(all->holders, (size_t)all->count, sizeof(holder), by_address);
    }
}

/* Whether these holders of one storage explain every reference to it and to its tensors. */
static bool are_alone(const census *all, const holder *first, const holder *end) {
    Py_ssize_t tensors = 0;
    for (const holder *at = first; at < end; tensors++) {
        PyObject *tensor = at->tensor;
        Py_ssize_t references = 0;
        Py_ssize_t views = 0;
        for (; at < end && at->tensor == tensor; at++) {
            views += at->leaf == BASE;
            references += at->leaf == BASE ? 1 : LEAF_REFERENCES;
        }
        /* A pin gives away a user in C++, unless a view explains it. */
        const bool is_counted = all->pin && !views;
        if (Py_REFCNT(tensor) > references + (views ? all->pin : 0) ||
            (!is_counted && ask_number(all, LK_HOST_TENSOR_USERS, tensor) != 1 + views)) {
            return false;
        }
    }
    /* What torch cannot resize may be another library's memory. */
    if (Py_REFCNT(first->storage) > (end - first) + all->pin ||
        ask_number(all, LK_HOST_IS_RESIZABLE, first->storage) != 1) {
        return false;
    }
    PyObject *address = ask(all, LK_HOST_ADDRESS, first->storage);
    const Py_ssize_t users = ask_number(all, LK_HOST_STORAGE_USERS, address);
    Py_XDECREF(address);
    return users == tensors + 1; /* its Python object is one */
}

static void judge(const census *all, PyObject *verdicts) {
    const holder *last = all->holders + all->count;
    for (const holder *at = all->holders, *end = at; at < last; at = end) {
        while (end < last && end->storage == at->storage) {
            end++;
        }
        for (const bool is_private = are_alone(all, at, end); is_private && at < end; at++) {
            if (at->leaf != BASE) {
                PyList_SetItem(verdicts, at->leaf, Py_NewRef(Py_True));
            }
        }
    }
}

PyObject *lk_find_private(const lk_map_host *host, PyObject *leaves) {
    const Py_ssize_t size = PyList_Size(leaves);
    census all = {.host = host, .pin = host->fields[LK_HOST_PINS] == Py_True};
    all.holders = PyMem_Calloc((size_t)size, 2 * sizeof(holder));
    if (!all.holders) {
        return PyErr_NoMemory();
    }
    PyObject *verdicts = PyList_New(size);
    if (verdicts) {
        for (Py_ssize_t index = 0; index < size; index++) {
            PyList_SetItem(verdicts, index, Py_NewRef(Py_False));
        }
        gather(&all, leaves, size);
        judge(&all, verdicts);
    }
    for (Py_ssize_t index = 0; index < all.count; index++) {
        Py_DECREF(all.holders[index].storage);
        Py_DECREF(all.holders[index].tensor);
    }
    PyMem_Free(all.holders);
    if (PyErr_Occurred()) {
        Py_CLEAR(verdicts);
    }
    return verdicts;
}
