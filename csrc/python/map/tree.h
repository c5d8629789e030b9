/* Pytrees for map: take one apart once, then read and build many of the same layout.
 *
 * A layout is a tuple (kind, type, context, children, flatten, unflatten), which
 * higher_order_ops/_eager/layout.py also reads. The host's `node_functions(value)` gives the last
 * two as a pair, or None for a leaf. Plain tuples, lists and dicts never reach it. */
#ifndef LK_PYTHON_MAP_TREE_H
#define LK_PYTHON_MAP_TREE_H

#include "python/map/host.h"

/* The tree's layout. Its leaves are appended to the list. */
PyObject *lk_tree_describe(const lk_map_host *host, PyObject *tree, PyObject *leaves);

bool lk_tree_is_tensor(PyObject *layout);

/* A new reference to the leaf with this index, or null with an exception set. */
typedef PyObject *(*lk_leaf_taker)(void *from, Py_ssize_t index);

PyObject *lk_tree_draw(PyObject *layout, lk_leaf_taker take, void *from);

/* A tree of the leaves in a sequence. */
PyObject *lk_tree_build(PyObject *layout, PyObject *leaves);

/* Appends each leaf to its own one of a tuple of lists. Returns 1, or 0 if the tree has another
 * layout, or -1 with an exception set. */
int lk_tree_deal(const lk_map_host *host, PyObject *layout, PyObject *tree, PyObject *columns);

#endif
