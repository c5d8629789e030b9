#include "core/checksum.h"

#include <string.h>

#include "core/compiler.h"

/* Independent sums, so that a multiplication need not wait for the one before it. */
enum { LANES = 8, BLOCK = LANES * sizeof(uint64_t) };

/* No two words give the same result, so a change to one word always shows. The shift brings the
 * high bits down: otherwise two flipped sign bits would cancel. */
static inline uint64_t mix(uint64_t sum, uint64_t word) {
    sum = (sum ^ word) * UINT64_C(0x9E3779B97F4A7C15);
    return sum ^ (sum >> 29);
}

static inline void add_block(uint64_t *sums, const char *block) {
    LK_UNROLL
    for (size_t lane = 0; lane < LANES; lane++) {
        uint64_t word;
        memcpy(&word, block + lane * sizeof word, sizeof word);
        sums[lane] = mix(sums[lane], word);
    }
}

uint64_t lk_checksum(const char *bytes, size_t size, uint64_t seed) {
    uint64_t sums[LANES] = {0};
    char last[BLOCK] = {0};
    const size_t whole = size - size % BLOCK;
    for (size_t at = 0; at < whole; at += BLOCK) {
        add_block(sums, bytes + at);
    }
    if (whole < size) {
        memcpy(last, bytes + whole, size - whole);
        add_block(sums, last);
    }
    for (size_t lane = 0; lane < LANES; lane++) {
        seed = mix(seed, mix(sums[lane], lane));
    }
    return seed;
}
