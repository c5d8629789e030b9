/* Finds the results that the body can never write to again. Only these may be copied early: a loop
 * would stack the others with their last values, and with any gradient that they gain. */
#ifndef LK_PYTHON_MAP_OWNERSHIP_H
#define LK_PYTHON_MAP_OWNERSHIP_H

#include "python/map/host.h"

/* A leaf of one row. It owns both objects. */
typedef struct {
    PyObject *storage;
    PyObject *tensor;
    Py_ssize_t column;
    bool is_private;
} lk_holder;

/* Reorders the holders, and marks those whose memory can be reached only through them and their
 * columns. */
void lk_mark_private(const lk_map_host *host, lk_holder *holders, Py_ssize_t count);

#endif
