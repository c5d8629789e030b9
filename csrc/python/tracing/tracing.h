/* The parts of the tracing area. Each adds its functions and classes to lowerkit._C. */
#ifndef LK_PYTHON_TRACING_H
#define LK_PYTHON_TRACING_H

#include "python/objects.h"

bool lk_add_arguments(PyObject *module);
bool lk_add_keys(PyObject *module);
bool lk_add_names(PyObject *module);
bool lk_add_sizes(PyObject *module);

#endif
