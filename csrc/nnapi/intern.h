/* A map from byte strings to numbers. */
#ifndef LK_NNAPI_INTERN_H
#define LK_NNAPI_INTERN_H

#include "core/buffer.h"

#define NN_ABSENT (-1)

/* Starts as {0}. */
typedef struct {
    struct nn_map_entry *entries;
    size_t capacity;
    size_t count;
    lk_buffer keys;
} nn_map;

/* Returns the key's number, or NN_ABSENT if it is not there. */
int32_t nn_map_find(const nn_map *map, const void *key, size_t size);

/* Adds a key, which must be new and not empty. */
bool nn_map_add(nn_map *map, const void *key, size_t size, int32_t number, lk_status *status);

void nn_map_free(nn_map *map);

#endif
