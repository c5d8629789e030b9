#include "python/objects.h"

PyObject *lk_get(PyObject *owner, const char *name) {
    /* Python caches look-ups by the address of the name. */
    PyObject *key = owner ? PyUnicode_InternFromString(name) : NULL;
    PyObject *found = key ? PyObject_GetAttr(owner, key) : NULL;
    Py_XDECREF(key);
    return found;
}

PyObject *lk_call(PyObject *owner, const char *method, PyObject *first, PyObject *second) {
    PyObject *function = lk_get(owner, method);
    PyObject *result =
        function ? PyObject_CallFunctionObjArgs(function, first, second, NULL) : NULL;
    Py_XDECREF(function);
    return result;
}

PyObject *lk_call_at(PyObject *owner, const char *method, Py_ssize_t index) {
    PyObject *number = PyLong_FromSsize_t(index);
    PyObject *result = number ? lk_call(owner, method, number, NULL) : NULL;
    Py_XDECREF(number);
    return result;
}

PyObject *lk_then(PyObject *owner, const char *method) {
    PyObject *result = lk_call(owner, method, NULL, NULL);
    Py_XDECREF(owner);
    return result;
}

bool lk_append(PyObject *list, PyObject *item) {
    const bool ok = item && PyList_Append(list, item) == 0;
    Py_XDECREF(item);
    return ok;
}

PyObject *lk_ask(PyObject *question, PyObject *object) {
    if (!object || PyErr_Occurred()) {
        return NULL;
    }
    PyObject *answer = PyUnicode_CheckExact(question)
                           ? PyObject_GetAttr(object, question)
                           : PyObject_CallFunctionObjArgs(question, object, NULL);
    if (!answer && PyErr_ExceptionMatches(PyExc_Exception)) {
        PyErr_Clear();
    }
    return answer;
}

bool lk_answers(PyObject *question, PyObject *object, const PyObject *expected) {
    PyObject *answer = lk_ask(question, object);
    Py_XDECREF(answer);
    return answer == expected;
}

Py_ssize_t lk_ask_number(PyObject *question, PyObject *object) {
    PyObject *answer = lk_ask(question, object);
    const Py_ssize_t number = answer && PyLong_CheckExact(answer) ? PyLong_AsSsize_t(answer) : -1;
    Py_XDECREF(answer);
    return number;
}
