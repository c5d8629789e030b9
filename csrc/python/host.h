/* How C reaches a host such as torch, which it never imports.
 *
 * An area declares a struct of PyObject pointers, and lists them as parts. Python hands over a dict
 * with an entry for each, once. It gets back a capsule that owns the filled struct, and passes that
 * to each call. */
#ifndef LK_PYTHON_HOST_H
#define LK_PYTHON_HOST_H

#include "python/objects.h"

#include <stddef.h>

typedef enum {
    LK_PART_OBJECT, /* the dict's entry of this name */
    LK_PART_TYPE,   /* the same, which must be a class */
    LK_PART_NAME,   /* the name itself as an interned string, to get an attribute by */
} lk_part_kind;

typedef struct {
    const char *name;
    size_t offset;
    lk_part_kind kind;
} lk_part;

#define LK_PART(host, member, kind) {#member, offsetof(host, member), LK_PART_##kind}
#define LK_NAME(host, member, text) {text, offsetof(host, member), LK_PART_NAME}

typedef struct {
    const char *maker; /* the function of lowerkit._C that makes such a capsule */
    size_t size;
    const lk_part *parts; /* ends with one that has no name */
} lk_host_kind;

PyObject *lk_host_new(const lk_host_kind *kind, PyObject *entries);

/* The struct, which lives as long as the capsule. */
const void *lk_host_open(const lk_host_kind *kind, PyObject *capsule);

#endif
