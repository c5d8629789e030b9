#include "python/map/tree.h"

/* The deepest tree. It stops one that contains itself, whatever Python's recursion limit is. */
#define DEEPEST 200

typedef enum { TENSOR, NOTHING, INTEGER, FOREIGN, TUPLE, LIST, DICT, NAMED, REGISTERED } node_kind;
enum { KIND, TYPE, CONTEXT, CHILDREN, FLATTEN, UNFLATTEN };

static node_kind kind_of(PyObject *layout) {
    return (node_kind)PyLong_AsSsize_t(PyTuple_GetItem(layout, KIND));
}

bool lk_tree_is_tensor(PyObject *layout) { return kind_of(layout) == TENSOR; }

static node_kind leaf_kind(const lk_map_host *host, PyObject *leaf) {
    if (lk_is_a(leaf, host->tensor_type)) {
        return TENSOR;
    }
    if (leaf == Py_None) {
        return NOTHING;
    }
    return PyLong_Check(leaf) ? INTEGER : FOREIGN;
}

static bool unpack_pair(PyObject *pair, PyObject **first, PyObject **second) {
    if (!PyTuple_Check(pair) || PyTuple_Size(pair) != 2) {
        PyErr_Format(PyExc_TypeError, "a pytree's flatten function must return a pair, not %R",
                     (PyObject *)Py_TYPE(pair));
        return false;
    }
    *first = Py_NewRef(PyTuple_GetItem(pair, 0));
    *second = Py_NewRef(PyTuple_GetItem(pair, 1));
    return true;
}

/* Turns a sequence into a tuple, and releases it. A null sequence gives null. */
static PyObject *into_tuple(PyObject *sequence) {
    PyObject *tuple = sequence ? PySequence_Tuple(sequence) : NULL;
    Py_XDECREF(sequence);
    return tuple;
}

/* A registered node's items as a tuple. The caller releases *context either way. */
static PyObject *open_registered(PyObject *flatten, PyObject *node, PyObject **context) {
    PyObject *items = NULL;
    PyObject *pair = PyObject_CallFunctionObjArgs(flatten, node, NULL);
    const bool ok = pair && unpack_pair(pair, &items, context);
    Py_XDECREF(pair);
    return ok ? into_tuple(items) : NULL;
}

/* A node taken apart. Every field is owned, and may be null. */
typedef struct {
    node_kind kind;
    PyObject *items;
    PyObject *context;
    PyObject *flatten;
    PyObject *unflatten;
} opened_node;

static bool open_node(const lk_map_host *host, PyObject *node, opened_node *opened) {
    if (PyTuple_CheckExact(node) || PyList_CheckExact(node)) {
        opened->kind = PyTuple_CheckExact(node) ? TUPLE : LIST;
        opened->items = PySequence_Tuple(node);
        return opened->items != NULL;
    }
    if (PyDict_CheckExact(node)) {
        opened->kind = DICT;
        opened->context = into_tuple(PyDict_Keys(node));
        opened->items = opened->context ? into_tuple(PyDict_Values(node)) : NULL;
        return opened->items != NULL;
    }
    opened->kind = leaf_kind(host, node);
    if (opened->kind != FOREIGN) {
        return true;
    }
    PyObject *functions = PyObject_CallFunctionObjArgs(host->node_functions, node, NULL);
    const bool is_leaf = functions == Py_None;
    if (functions && !is_leaf && unpack_pair(functions, &opened->flatten, &opened->unflatten)) {
        opened->items = open_registered(opened->flatten, node, &opened->context);
        const bool is_named = PyTuple_Check(node) && opened->context == (PyObject *)Py_TYPE(node);
        opened->kind = is_named ? NAMED : REGISTERED;
    }
    Py_XDECREF(functions);
    return is_leaf || opened->items;
}

static PyObject *or_none(PyObject *object) { return object ? object : Py_None; }

static PyObject *describe(const lk_map_host *host, PyObject *tree, PyObject *leaves, int depth) {
    if (depth > DEEPEST) {
        return PyErr_Format(PyExc_RecursionError,
                            "map: a pytree contains itself, or is more than %d levels deep",
                            DEEPEST);
    }
    opened_node node = {0};
    PyObject *layout = NULL;
    PyObject *children = NULL;
    PyObject *kind = NULL;
    if (!open_node(host, tree, &node) || (!node.items && PyList_Append(leaves, tree) < 0)) {
        goto done;
    }
    const Py_ssize_t count = node.items ? PyTuple_Size(node.items) : 0;
    children = PyTuple_New(count);
    for (Py_ssize_t index = 0; children && index < count; index++) {
        PyObject *child = describe(host, PyTuple_GetItem(node.items, index), leaves, depth + 1);
        if (!child || PyTuple_SetItem(children, index, child) < 0) {
            goto done;
        }
    }
    kind = children ? PyLong_FromSsize_t(node.kind) : NULL;
    if (kind) {
        layout = PyTuple_Pack(6, kind, (PyObject *)Py_TYPE(tree), or_none(node.context), children,
                              or_none(node.flatten), or_none(node.unflatten));
    }
done:
    Py_XDECREF(kind);
    Py_XDECREF(children);
    Py_XDECREF(node.items);
    Py_XDECREF(node.context);
    Py_XDECREF(node.flatten);
    Py_XDECREF(node.unflatten);
    return layout;
}

PyObject *lk_tree_describe(const lk_map_host *host, PyObject *tree, PyObject *leaves) {
    return describe(host, tree, leaves, 0);
}

typedef struct {
    lk_leaf_taker take;
    void *from;
    Py_ssize_t next;
} leaf_source;

static PyObject *build(PyObject *layout, leaf_source *source);

static PyObject *build_dict(PyObject *keys, PyObject *children, leaf_source *source) {
    PyObject *dict = PyDict_New();
    for (Py_ssize_t index = 0; dict && index < PyTuple_Size(children); index++) {
        PyObject *key = PyTuple_GetItem(keys, index);
        PyObject *value = key ? build(PyTuple_GetItem(children, index), source) : NULL;
        if (!value || PyDict_SetItem(dict, key, value) < 0) {
            Py_CLEAR(dict);
        }
        Py_XDECREF(value);
    }
    return dict;
}

static PyObject *build_sequence(bool as_tuple, PyObject *children, leaf_source *source) {
    const Py_ssize_t count = PyTuple_Size(children);
    PyObject *items = as_tuple ? PyTuple_New(count) : PyList_New(count);
    for (Py_ssize_t index = 0; items && index < count; index++) {
        PyObject *item = build(PyTuple_GetItem(children, index), source);
        if (!item || (as_tuple ? PyTuple_SetItem : PyList_SetItem)(items, index, item) < 0) {
            Py_CLEAR(items);
        }
    }
    return items;
}

static PyObject *build(PyObject *layout, leaf_source *source) {
    const node_kind kind = kind_of(layout);
    if (kind <= FOREIGN) {
        return source->take(source->from, source->next++);
    }
    PyObject *context = PyTuple_GetItem(layout, CONTEXT);
    PyObject *children = PyTuple_GetItem(layout, CHILDREN);
    if (kind == DICT) {
        return build_dict(context, children, source);
    }
    PyObject *items = build_sequence(kind == TUPLE || kind == NAMED, children, source);
    if (!items || kind == TUPLE || kind == LIST) {
        return items;
    }
    PyObject *unflatten = PyTuple_GetItem(layout, UNFLATTEN);
    PyObject *node = kind == NAMED ? PyObject_CallObject(context, items)
                                   : PyObject_CallFunctionObjArgs(unflatten, items, context, NULL);
    Py_DECREF(items);
    return node;
}

PyObject *lk_tree_draw(PyObject *layout, lk_leaf_taker take, void *from) {
    return build(layout, &(leaf_source){.take = take, .from = from});
}

static PyObject *take_item(void *leaves, Py_ssize_t index) {
    return PySequence_GetItem(leaves, index);
}

PyObject *lk_tree_build(PyObject *layout, PyObject *leaves) {
    return lk_tree_draw(layout, take_item, leaves);
}

typedef struct {
    const lk_map_host *host;
    PyObject *columns;
    Py_ssize_t next;
} leaf_sink;

static int deal(PyObject *layout, PyObject *tree, leaf_sink *sink);

/* Matches a dict's items with the layout's by key, since rows may fill their dicts in different
 * orders. */
static int deal_dict(PyObject *keys, PyObject *children, PyObject *dict, leaf_sink *sink) {
    int same = PyDict_Size(dict) == PyTuple_Size(keys);
    for (Py_ssize_t index = 0; same == 1 && index < PyTuple_Size(keys); index++) {
        PyObject *child = PyTuple_GetItem(children, index);
        PyObject *key = PyTuple_GetItem(keys, index);
        PyObject *value = child ? Py_XNewRef(PyDict_GetItemWithError(dict, key)) : NULL;
        if (!value) {
            return PyErr_Occurred() ? -1 : 0;
        }
        same = deal(child, value, sink);
        Py_DECREF(value);
    }
    return same;
}

static int deal_items(PyObject *children, PyObject *items, leaf_sink *sink) {
    const Py_ssize_t count = PyTuple_Size(children);
    int same = PyTuple_Size(items) == count;
    for (Py_ssize_t index = 0; same == 1 && index < count; index++) {
        same = deal(PyTuple_GetItem(children, index), PyTuple_GetItem(items, index), sink);
    }
    return same;
}

static int deal(PyObject *layout, PyObject *tree, leaf_sink *sink) {
    const node_kind kind = kind_of(layout);
    if (kind <= FOREIGN) {
        if (leaf_kind(sink->host, tree) != kind) {
            return 0;
        }
        return PyList_Append(PyTuple_GetItem(sink->columns, sink->next++), tree) < 0 ? -1 : 1;
    }
    if ((PyObject *)Py_TYPE(tree) != PyTuple_GetItem(layout, TYPE)) {
        return 0;
    }
    PyObject *children = PyTuple_GetItem(layout, CHILDREN);
    if (kind == TUPLE || kind == NAMED) {
        return deal_items(children, tree, sink);
    }
    PyObject *expected = PyTuple_GetItem(layout, CONTEXT);
    if (kind == DICT) {
        return deal_dict(expected, children, tree, sink);
    }
    PyObject *context = NULL;
    PyObject *items = kind == LIST
                          ? PyList_AsTuple(tree)
                          : open_registered(PyTuple_GetItem(layout, FLATTEN), tree, &context);
    int same = items ? PyObject_RichCompareBool(or_none(context), expected, Py_EQ) : -1;
    if (same == 1) {
        same = deal_items(children, items, sink);
    }
    Py_XDECREF(items);
    Py_XDECREF(context);
    return same;
}

int lk_tree_deal(const lk_map_host *host, PyObject *layout, PyObject *tree, PyObject *columns) {
    return deal(layout, tree, &(leaf_sink){.host = host, .columns = columns});
}
