/* The helpers of all C that drives Python objects. Include it first: it brings in Python.h.
 *
 * Unless its comment says otherwise, a function returns a new reference, and fails by returning
 * null or false with an exception set. */
#ifndef LK_PYTHON_OBJECTS_H
#define LK_PYTHON_OBJECTS_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdbool.h>

/* A wheel that is built with any Python's headers must run on 3.11. Newer headers break that in
 * two ways, even under 3.11's limited API.
 *
 * From 3.12, the macros that return None, True, False and NotImplemented take them for immortal,
 * and add no reference. Write `return Py_NewRef(Py_None)` instead. A test keeps the macros out.
 *
 * From 3.13, PY_SSIZE_T_CLEAN is ignored, and 3.11 then refuses each format that has a '#'. These
 * are the functions that it chose, which the stable ABI keeps. */
#if PY_VERSION_HEX >= 0x030D0000
PyAPI_FUNC(int) _PyArg_ParseTuple_SizeT(PyObject *, const char *, ...);
PyAPI_FUNC(PyObject *) _Py_BuildValue_SizeT(const char *, ...);
#define PyArg_ParseTuple _PyArg_ParseTuple_SizeT
#define Py_BuildValue _Py_BuildValue_SizeT
#endif

/* Releases the result of a call that is made for its effect, and says whether the call worked. */
static inline bool lk_succeeded(PyObject *result) {
    Py_XDECREF(result);
    return result != NULL;
}

/* Whether the object is of this type or a subtype. Unlike isinstance, it runs no Python code. */
static inline bool lk_is_a(PyObject *object, PyObject *type) {
    return PyObject_TypeCheck(object, (PyTypeObject *)type);
}

static inline bool lk_is_exactly(PyObject *object, const PyObject *type) {
    return (PyObject *)Py_TYPE(object) == type;
}

/* An attribute, and a call of a method. A null owner gives null, so that these can be chained.
 * Arguments that the method does not take are null. */
PyObject *lk_get(PyObject *owner, const char *name);
PyObject *lk_call(PyObject *owner, const char *method, PyObject *first, PyObject *second);
PyObject *lk_call_at(PyObject *owner, const char *method, Py_ssize_t index);

/* Calls a method without arguments, and releases the owner. */
PyObject *lk_then(PyObject *owner, const char *method);

/* Appends the item and releases it. A null item is a failure that is passed on. */
bool lk_append(PyObject *list, PyObject *item);

/* Asks about an object where no answer is also fine, as for the storage of a sparse tensor. The
 * question is an attribute's name or a function of the object, which may be null. No answer gives
 * null, and leaves an exception set only if it is one such as KeyboardInterrupt. */
PyObject *lk_ask(PyObject *question, PyObject *object);

/* Whether lk_ask gives this very object. */
bool lk_answers(PyObject *question, PyObject *object, const PyObject *expected);

/* lk_ask for a count. It is negative if there is no answer. */
Py_ssize_t lk_ask_number(PyObject *question, PyObject *object);

#endif
