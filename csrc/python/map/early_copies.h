/* Moves results that need no gradient from their columns into the output, while the loop runs.
 * A row that has moved is None in its column. */
#ifndef LK_PYTHON_MAP_EARLY_COPIES_H
#define LK_PYTHON_MAP_EARLY_COPIES_H

#include "python/map/host.h"

typedef struct lk_early_copies lk_early_copies;

/* For columns that hold the first of `count` rows. Null if none may move, or with an exception. */
lk_early_copies *lk_early_copies_open(const lk_map_host *host, PyObject *columns, Py_ssize_t count);

/* How many rows must have come for the next lk_early_copies_move. */
Py_ssize_t lk_early_copies_next_check(const lk_early_copies *copies);

/* For a block, and after the last row. False with an exception set. */
bool lk_early_copies_move(lk_early_copies *copies);
bool lk_early_copies_drain(lk_early_copies *copies);

/* A column's output, borrowed, and whether every row is in it. Null if none is. */
PyObject *lk_early_copies_whole(const lk_early_copies *copies, Py_ssize_t column, bool *is_full);

void lk_early_copies_close(lk_early_copies *copies);

#endif
