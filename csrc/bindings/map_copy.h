/* Copies a row's result into its place, for a fraction of what any call into torch costs. */
#ifndef LK_BINDINGS_MAP_COPY_H
#define LK_BINDINGS_MAP_COPY_H

#include "bindings/bindings.h"

typedef struct lk_tensor_exchange lk_tensor_exchange;

/* The DLPack functions in a tensor type's capsule, or null if we cannot use them. Never raises. */
const lk_tensor_exchange *lk_tensor_exchange_of(PyObject *capsule);

/* whole[index] = row, if both are dense in CPU memory and agree in type and shape. DLPack knows
 * nothing of gradients or lazy signs, so the caller rules them out. Never raises. */
bool lk_copy_row(const lk_tensor_exchange *exchange, PyObject *whole, Py_ssize_t index,
                 PyObject *row);

#endif
