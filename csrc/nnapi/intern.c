#include "nnapi/intern.h"

#include <stdlib.h>
#include <string.h>

typedef struct nn_map_entry {
    size_t hash;
    size_t key_offset;
    size_t key_size; /* 0 in a free entry */
    int32_t number;
} entry;

/* FNV-1a, with the well-mixed high half folded into the bits that pick an entry. */
static size_t hash_of(const unsigned char *key, size_t size) {
    uint64_t hash = UINT64_C(0xcbf29ce484222325);
    for (size_t index = 0; index < size; index++) {
        hash = (hash ^ key[index]) * UINT64_C(0x100000001b3);
    }
    return (size_t)(hash ^ (hash >> 32));
}

int32_t nn_map_find(const nn_map *map, const void *key, size_t size) {
    if (map->count == 0) {
        return NN_ABSENT;
    }
    const size_t hash = hash_of(key, size);
    for (size_t probe = hash;; probe++) {
        const entry *found = &map->entries[probe & (map->capacity - 1)];
        if (found->key_size == 0) {
            return NN_ABSENT;
        }
        if (found->hash == hash && found->key_size == size &&
            memcmp(map->keys.data + found->key_offset, key, size) == 0) {
            return found->number;
        }
    }
}

static void place(entry *entries, size_t capacity, const entry *added) {
    size_t probe = added->hash;
    while (entries[probe & (capacity - 1)].key_size != 0) {
        probe++;
    }
    entries[probe & (capacity - 1)] = *added;
}

static bool grow(nn_map *map, lk_status *status) {
    const size_t capacity = map->capacity ? 2 * map->capacity : 64;
    entry *entries = lk_allocate(capacity, sizeof(entry), status);
    if (!entries) {
        return false;
    }
    memset(entries, 0, capacity * sizeof(entry));
    for (size_t index = 0; index < map->capacity; index++) {
        if (map->entries[index].key_size != 0) {
            place(entries, capacity, &map->entries[index]);
        }
    }
    free(map->entries);
    map->entries = entries;
    map->capacity = capacity;
    return true;
}

bool nn_map_add(nn_map *map, const void *key, size_t size, int32_t number, lk_status *status) {
    const entry added = {hash_of(key, size), map->keys.size, size, number};
    if ((2 * map->count >= map->capacity && !grow(map, status)) ||
        !lk_buffer_append(&map->keys, key, size, status)) {
        return false;
    }
    place(map->entries, map->capacity, &added);
    map->count++;
    return true;
}

void nn_map_free(nn_map *map) {
    free(map->entries);
    free(map->keys.data);
}
