#include "python/map/ownership.h"

#include <stdlib.h>

/* We hold two references to each leaf: one in its column, and one in its lk_holder. */
enum { LEAF_REFERENCES = 2 };

static int by_address(const void *left, const void *right) {
    const lk_holder *a = left;
    const lk_holder *b = right;
    const bool share = a->storage == b->storage;
    const uintptr_t first = (uintptr_t)(share ? a->tensor : a->storage);
    const uintptr_t second = (uintptr_t)(share ? b->tensor : b->storage);
    return (first > second) - (first < second);
}

/* The holders that share one storage, sorted so that those of one tensor are adjacent. */
typedef struct {
    const lk_map_host *host;
    const lk_holder *first;
    const lk_holder *end;
    Py_ssize_t pin;
    PyObject *base; /* owned: the tensor that some leaves are views of */
    Py_ssize_t views;
} family;

static bool is_new_tensor(const family *all, const lk_holder *at) {
    return at == all->first || at->tensor != at[-1].tensor;
}

static void find_base(family *all) {
    for (const lk_holder *at = all->first; at < all->end; at++) {
        PyObject *base = is_new_tensor(all, at) ? lk_ask(all->host->base, at->tensor) : NULL;
        if (base && !all->base && lk_is_exactly(base, all->host->tensor_type) &&
            lk_answers(all->host->storage, base, at->storage)) {
            all->base = Py_NewRef(base);
        }
        all->views += base && base == all->base;
        Py_XDECREF(base);
    }
}

/* Whether nobody else refers to the tensor, in Python or in C++. `references` is how many we hold
 * through the leaves. */
static bool is_ours(const family *all, PyObject *tensor, Py_ssize_t references) {
    if (tensor == all->base) {
        return Py_REFCNT(tensor) <= references + 1 + all->pin &&
               lk_ask_number(all->host->tensor_users, tensor) == 1 + all->views;
    }
    /* Where torch pins Python objects, a user in C++ already shows in the reference count. */
    return Py_REFCNT(tensor) <= references &&
           (all->pin || lk_ask_number(all->host->tensor_users, tensor) == 1);
}

static bool explain_tensors(const family *all, Py_ssize_t users) {
    bool is_base_a_leaf = false;
    for (const lk_holder *at = all->first; at < all->end; users--) {
        PyObject *tensor = at->tensor;
        Py_ssize_t references = 0;
        for (; at < all->end && at->tensor == tensor; at++) {
            references += LEAF_REFERENCES;
        }
        is_base_a_leaf = is_base_a_leaf || tensor == all->base;
        if (!is_ours(all, tensor, references)) {
            return false;
        }
    }
    return all->base && !is_base_a_leaf ? users == 1 && is_ours(all, all->base, 0) : users == 0;
}

static bool are_alone(family *all) {
    PyObject *storage = all->first->storage;
    const Py_ssize_t holders = all->end - all->first;
    if (Py_REFCNT(storage) > holders + all->pin) {
        return false;
    }
    PyObject *address = lk_ask(all->host->address, storage);
    /* The storage's own Python object counts as one user, so it is taken off. */
    const Py_ssize_t users = lk_ask_number(all->host->storage_users, address) - 1;
    Py_XDECREF(address);
    if (users < 1 || users > holders + 1) {
        return false;
    }
    if (users > 1) {
        find_base(all);
    }
    /* A storage that torch cannot resize may be another library's memory, so it is never
     * private. */
    return explain_tensors(all, users) && lk_answers(all->host->is_resizable, storage, Py_True);
}

void lk_mark_private(const lk_map_host *host, lk_holder *holders, Py_ssize_t count) {
    if (count > 1) {
        qsort(holders, (size_t)count, sizeof(lk_holder), by_address);
    }
    const lk_holder *last = holders + count;
    for (lk_holder *at = holders; at < last;) {
        family all = {host, at, at, .pin = host->pins == Py_True};
        while (all.end < last && all.end->storage == at->storage) {
            all.end++;
        }
        for (const bool is_private = are_alone(&all); at < all.end; at++) {
            at->is_private = is_private;
        }
        Py_XDECREF(all.base);
    }
}
