/* A base class whose instances lend out the buffer of their `memory` attribute.
 * Before Python 3.12, a class that is written in Python cannot have a buffer. */
#include "python/areas.h"

static int lend(PyObject *self, Py_buffer *view, int flags) {
    PyObject *memory = PyObject_GetAttrString(self, "memory");
    int result = -1;
    view->obj = NULL;
    if (memory && PyMemoryView_Check(memory)) {
        result = PyObject_GetBuffer(memory, view, flags);
    } else if (memory) {
        PyErr_SetString(PyExc_TypeError, "a Lender's memory must be a memoryview");
    }
    Py_XDECREF(memory);
    return result;
}

static PyType_Slot slots[] = {
    {Py_bf_getbuffer, (void *)lend},
    {0, NULL},
};

static PyType_Spec spec = {
    .name = "lowerkit._C.Lender",
    .basicsize = sizeof(PyObject),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_IMMUTABLETYPE,
    .slots = slots,
};

int lk_add_lender_area(PyObject *module) {
    PyObject *type = PyType_FromSpec(&spec);
    const int result = type ? PyModule_AddType(module, (PyTypeObject *)type) : -1;
    Py_XDECREF(type);
    return result;
}
