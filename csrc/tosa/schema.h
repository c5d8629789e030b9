/* Where the tables of a TOSA flatbuffer hold offsets. Nothing else of the schema matters here. */
#ifndef LK_TOSA_SCHEMA_H
#define LK_TOSA_SCHEMA_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { LK_TOSA_MOST_FIELDS = 14 };

typedef enum {
    LK_TOSA_UNKNOWN,     /* past the last field that we know */
    LK_TOSA_SCALAR,      /* stored in the table itself */
    LK_TOSA_VECTOR,      /* an offset to a string, or to a vector of scalars */
    LK_TOSA_STRINGS,     /* an offset to a vector of offsets to strings */
    LK_TOSA_TABLE,       /* an offset to a `child` */
    LK_TOSA_TABLES,      /* an offset to a vector of offsets to a `child` each */
    LK_TOSA_ATTRIBUTE,   /* an offset to a table whose kind the field before this one gives */
    LK_TOSA_DATA,        /* an offset to a tensor's bytes */
    LK_TOSA_FILE_OFFSET, /* 64 bits: where a tensor's bytes lie after the flatbuffer */
    LK_TOSA_FILE_SIZE,   /* 64 bits: how many they are; it follows the offset */
} lk_tosa_kind;

typedef struct lk_tosa_table {
    struct {
        lk_tosa_kind kind;
        const struct lk_tosa_table *child;
    } fields[LK_TOSA_MOST_FIELDS];
} lk_tosa_table;

extern const lk_tosa_table lk_tosa_graph;

/* Gives the layout of an attribute's table. Returns false for a kind that we do not know. */
bool lk_tosa_attribute(uint8_t kind, lk_tosa_table *table);

#endif
