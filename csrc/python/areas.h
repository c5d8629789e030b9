/* Each of these adds its functions to lowerkit._C, or returns -1 with an exception set. */
#ifndef LK_PYTHON_AREAS_H
#define LK_PYTHON_AREAS_H

#include "python/objects.h"

int lk_add_ir_area(PyObject *module);
int lk_add_lender_area(PyObject *module);
int lk_add_map_area(PyObject *module);
int lk_add_opset_area(PyObject *module);
int lk_add_tracing_area(PyObject *module);

#endif
