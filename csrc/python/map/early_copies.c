#include "python/map/early_copies.h"

#include "python/map/ownership.h"

/* No row is moved early while all results together stay within these limits. Checking that a row
 * may move costs a tenth of a small body. */
#define KEPT_ROWS 1024
#define KEPT_BYTES ((Py_ssize_t)4 << 20)
/* Rows move in blocks of at most this size. A copy on an accelerator must be larger to pay. */
#define BLOCK_ROWS 256
#define BLOCK_BYTES ((Py_ssize_t)512 << 10)
#define DEVICE_BLOCK_BYTES ((Py_ssize_t)32 << 20)
/* After this many rows in a row that could not move, the pauses between checks grow. */
#define PATIENCE 8

typedef struct {
    PyObject *column; /* borrowed */
    PyObject *whole;  /* the stacked output; None until a row has moved */
    PyObject *places; /* the indices of the rows that are about to move */
    Py_ssize_t moved;
} destination;

struct lk_early_copies {
    const lk_map_host *host;
    PyObject *shield;
    Py_ssize_t count;
    Py_ssize_t block;
    Py_ssize_t checked;    /* rows before this one are never checked again */
    Py_ssize_t next_check; /* the number of finished rows at which to check again */
    Py_ssize_t misses;
    Py_ssize_t width;
    lk_holder *holders;
    destination each[];
};

static PyObject *leaf_at(PyObject *columns, Py_ssize_t column, Py_ssize_t row) {
    return Py_XNewRef(PyList_GetItem(PyTuple_GetItem(columns, column), row));
}

/* The leaf's storage, or null if it is no plain tensor. */
static PyObject *storage_of(const lk_map_host *host, PyObject *leaf) {
    return leaf && lk_is_exactly(leaf, host->tensor_type) ? lk_ask(host->storage, leaf) : NULL;
}

/* The bytes that the first row keeps alive, which for a view is all of its storage. */
static Py_ssize_t weigh_row(const lk_map_host *host, PyObject *columns) {
    Py_ssize_t bytes = 0;
    for (Py_ssize_t index = 0; bytes < DEVICE_BLOCK_BYTES && index < PyTuple_Size(columns);
         index++) {
        PyObject *leaf = leaf_at(columns, index, 0);
        PyObject *storage = storage_of(host, leaf);
        const Py_ssize_t size = lk_ask_number(host->storage_bytes, storage);
        bytes += size < 0 ? 0 : Py_MIN(size, DEVICE_BLOCK_BYTES);
        Py_XDECREF(storage);
        Py_XDECREF(leaf);
    }
    return bytes;
}

static Py_ssize_t rows_within(Py_ssize_t bytes, Py_ssize_t row_bytes, Py_ssize_t most) {
    const Py_ssize_t rows = row_bytes ? Py_MIN(bytes / row_bytes, most) : most;
    return Py_MAX(rows, 1);
}

/* Opens a destination for each column that may move. Returns the bytes that a block may take, or 0
 * if there is no such column. */
static Py_ssize_t open_each(lk_early_copies *all, PyObject *columns) {
    Py_ssize_t budget = 0;
    for (Py_ssize_t index = 0; !PyErr_Occurred() && index < all->width; index++) {
        PyObject *first = leaf_at(columns, index, 0);
        if (first && lk_is_exactly(first, all->host->tensor_type) &&
            lk_answers(all->host->requires_grad, first, Py_False)) {
            const bool is_cpu = lk_answers(all->host->is_cpu, first, Py_True);
            budget = Py_MAX(budget, is_cpu ? BLOCK_BYTES : DEVICE_BLOCK_BYTES);
            all->each[index] = (destination){PyTuple_GetItem(columns, index), Py_NewRef(Py_None),
                                             PyList_New(0), 0};
        }
        Py_XDECREF(first);
    }
    return PyErr_Occurred() ? 0 : budget;
}

lk_early_copies *lk_early_copies_open(const lk_map_host *host, PyObject *columns,
                                      Py_ssize_t count) {
    const Py_ssize_t row_bytes = weigh_row(host, columns);
    if (PyErr_Occurred() || count <= rows_within(KEPT_BYTES, row_bytes, KEPT_ROWS)) {
        return NULL;
    }
    const Py_ssize_t width = PyTuple_Size(columns);
    lk_early_copies *all =
        PyMem_Calloc(1, sizeof(lk_early_copies) + ((size_t)width * sizeof(destination)));
    if (!all) {
        PyErr_NoMemory();
        return NULL;
    }
    all->host = host;
    all->count = count;
    all->width = width;
    const Py_ssize_t budget = open_each(all, columns);
    all->shield = budget ? PyObject_CallNoArgs(host->shield) : NULL;
    if (all->shield && all->shield != Py_None) {
        all->block = rows_within(budget, row_bytes, BLOCK_ROWS);
        /* If the rows do not divide into whole blocks, the short block comes first. */
        all->next_check = count <= all->block ? count : ((count - 1) % all->block) + 1;
        all->holders = PyMem_Calloc((size_t)width, sizeof(lk_holder));
        if (all->holders) {
            return all;
        }
        PyErr_NoMemory();
    }
    lk_early_copies_close(all);
    return NULL;
}

static bool add_place(const destination *to, Py_ssize_t row) {
    PyObject *place = PyLong_FromSsize_t(row);
    const bool ok = place && PyList_Append(to->places, place) == 0;
    Py_XDECREF(place);
    return ok;
}

/* Has torch move the chosen rows. It leaves them all in their column if one does not fit. */
static bool copy_rows(const lk_early_copies *all, destination *to) {
    const Py_ssize_t count = to->places ? PyList_Size(to->places) : 0;
    if (count == 0) {
        return true;
    }
    PyObject *whole = PyObject_CallFunction(all->host->copy_rows, "OOOn", to->column, to->places,
                                            to->whole, all->count);
    if (whole && whole != Py_None) {
        Py_DECREF(to->whole);
        to->whole = Py_NewRef(whole);
        to->moved += count;
    }
    return lk_succeeded(whole) && PyList_SetSlice(to->places, 0, PY_SSIZE_T_MAX, NULL) == 0;
}

static bool choose_private_leaves(lk_early_copies *all, Py_ssize_t row) {
    Py_ssize_t count = 0;
    for (Py_ssize_t index = 0; index < all->width; index++) {
        PyObject *column = all->each[index].column;
        PyObject *leaf = column ? Py_XNewRef(PyList_GetItem(column, row)) : NULL;
        PyObject *storage = storage_of(all->host, leaf);
        if (storage) {
            all->holders[count++] = (lk_holder){storage, leaf, index, false};
        } else {
            Py_XDECREF(leaf);
        }
    }
    lk_mark_private(all->host, all->holders, count);
    bool ok = !PyErr_Occurred();
    all->misses++;
    for (const lk_holder *at = all->holders; at < all->holders + count; at++) {
        if (ok && at->is_private) {
            ok = add_place(&all->each[at->column], row);
            all->misses = 0;
        }
        Py_DECREF(at->storage);
        Py_DECREF(at->tensor);
    }
    return ok;
}

static bool move_block(lk_early_copies *all) {
    const Py_ssize_t end = all->next_check;
    bool ok = true;
    do {
        ok = choose_private_leaves(all, all->checked++);
    } while (ok && all->checked < end && all->misses < PATIENCE);
    for (Py_ssize_t index = 0; ok && index < all->width; index++) {
        ok = copy_rows(all, &all->each[index]);
    }
    const Py_ssize_t pause = all->misses < PATIENCE ? 0 : Py_MIN(all->misses, BLOCK_ROWS);
    all->misses += pause;
    /* The newest row is checked again next time, since a body may hold its result until it has made
     * the next. */
    all->checked = pause ? end : end - 1;
    all->next_check = end + Py_MAX(all->block, pause);
    return ok;
}

static bool move_the_rest(lk_early_copies *all) {
    bool ok = true;
    for (destination *to = all->each; ok && to < all->each + all->width; to++) {
        for (Py_ssize_t row = 0; ok && to->moved && row < all->count; row++) {
            PyObject *leaf = PyList_GetItem(to->column, row);
            ok = leaf && (!lk_is_exactly(leaf, all->host->tensor_type) || add_place(to, row));
        }
        ok = ok && copy_rows(all, to);
    }
    return ok;
}

static bool run_shielded(lk_early_copies *all, bool (*step)(lk_early_copies *)) {
    if (!lk_succeeded(PyObject_CallMethod(all->shield, "__enter__", NULL))) {
        return false;
    }
    const bool ok = step(all);
    PyObject *error[3];
    PyErr_Fetch(&error[0], &error[1], &error[2]);
    const bool has_left = lk_succeeded(
        PyObject_CallMethod(all->shield, "__exit__", "OOO", Py_None, Py_None, Py_None));
    if (!ok) {
        PyErr_Restore(error[0], error[1], error[2]);
    }
    return ok && has_left;
}

Py_ssize_t lk_early_copies_next_check(const lk_early_copies *copies) {
    /* No body runs after the last block, so that needs no check. */
    return copies->next_check < copies->count ? copies->next_check : PY_SSIZE_T_MAX;
}

bool lk_early_copies_move(lk_early_copies *copies) { return run_shielded(copies, move_block); }

bool lk_early_copies_drain(lk_early_copies *copies) { return run_shielded(copies, move_the_rest); }

PyObject *lk_early_copies_whole(const lk_early_copies *copies, Py_ssize_t column, bool *is_full) {
    const destination *from = &copies->each[column];
    *is_full = from->moved == copies->count;
    return from->moved ? from->whole : NULL;
}

void lk_early_copies_close(lk_early_copies *copies) {
    if (!copies) {
        return;
    }
    for (destination *to = copies->each; to < copies->each + copies->width; to++) {
        Py_XDECREF(to->whole);
        Py_XDECREF(to->places);
    }
    Py_XDECREF(copies->shield);
    PyMem_Free(copies->holders);
    PyMem_Free(copies);
}
