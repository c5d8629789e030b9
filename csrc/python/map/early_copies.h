/* Moves results that need no gradient from their columns into the output, while the loop runs.
 * A row that has moved is None in its column. */
#ifndef LK_PYTHON_MAP_EARLY_COPIES_H
#define LK_PYTHON_MAP_EARLY_COPIES_H

#include "python/map/host.h"

typedef struct lk_outlets lk_outlets;

/* For columns that hold the first of `count` rows. Null if none may move, or with an exception. */
lk_outlets *lk_outlets_open(const lk_map_host *host, PyObject *columns, Py_ssize_t count);

/* How many rows must have come for the next lk_outlets_move. */
Py_ssize_t lk_outlets_next_check(const lk_outlets *outlets);

/* For a block, and after the last row. False with an exception set. */
bool lk_outlets_move(lk_outlets *outlets);
bool lk_outlets_drain(lk_outlets *outlets);

/* A column's output, borrowed, and whether every row is in it. Null if none is. */
PyObject *lk_outlets_whole(const lk_outlets *outlets, Py_ssize_t column, bool *is_full);

void lk_outlets_close(lk_outlets *outlets);

#endif
