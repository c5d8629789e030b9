/* A checksum that runs at the speed of memory. It notices accidents, and resists no attacker. */
#ifndef LK_CORE_CHECKSUM_H
#define LK_CORE_CHECKSUM_H

#include <stddef.h>
#include <stdint.h>

/* To cover several pieces, pass each one's result as the seed of the next. */
uint64_t lk_checksum(const char *bytes, size_t size, uint64_t seed);

#endif
