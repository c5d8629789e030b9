/* Moves results that need no gradient from their columns into the output, while the loop runs.
 * A row that has moved is None in its column. */
#ifndef LK_PYTHON_MAP_EARLY_COPIES_H
#define LK_PYTHON_MAP_EARLY_COPIES_H

#include "python/map/host.h"

typedef struct lk_early_copies lk_early_copies;

/* Prepares to move rows, once the columns hold the first of `count`. Returns null if none may move,
 * or with an exception set. */
lk_early_copies *lk_early_copies_open(const lk_map_host *host, PyObject *columns, Py_ssize_t count);

/* The number of finished rows at which lk_early_copies_move is next due. */
Py_ssize_t lk_early_copies_next_check(const lk_early_copies *copies);

/* The first moves the block of rows that is due, and the second the rest, after the last row. They
 * return false with an exception set. */
bool lk_early_copies_move(lk_early_copies *copies);
bool lk_early_copies_drain(lk_early_copies *copies);

/* Returns a column's output, borrowed, and sets whether every row is in it. Returns null if no row
 * has moved. */
PyObject *lk_early_copies_whole(const lk_early_copies *copies, Py_ssize_t column, bool *is_full);

void lk_early_copies_close(lk_early_copies *copies);

#endif
