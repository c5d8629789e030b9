/* Finds the results that the body can never write to again. Only these may be copied early: a loop
 * would stack the others with their last values, and with any gradient that they gain. */
#ifndef LK_BINDINGS_MAP_PRIVATE_H
#define LK_BINDINGS_MAP_PRIVATE_H

#include "bindings/map_results.h"

/* A list of bools: for each item, whether it is a plain tensor whose memory can be reached only
 * through `leaves` and the columns that they were taken from. Null with an exception set. */
PyObject *lk_find_private(const lk_map_host *host, PyObject *leaves);

#endif
