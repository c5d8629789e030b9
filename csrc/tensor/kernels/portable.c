/* The tier for any processor. Its permutes are lk_gather's. */
#include <string.h>

#include "tensor/kernels/narrow_float.h"

LK_ALWAYS_INLINE void narrow(const char *src, char *dst, size_t count, lk_narrow type) {
    for (size_t index = 0; index < count; index++) {
        uint32_t bits;
        memcpy(&bits, src + 4 * index, 4);
        uint16_t code = (uint16_t)lk_narrow_bits(bits, type);
        if (lk_format_of(type).bytes == 2) {
            memcpy(dst + 2 * index, &code, 2);
        } else {
            ((uint8_t *)dst)[index] = (uint8_t)code;
        }
    }
}

LK_ALWAYS_INLINE void widen(const char *src, char *dst, size_t count, lk_narrow type) {
    for (size_t index = 0; index < count; index++) {
        uint16_t code;
        if (lk_format_of(type).bytes == 2) {
            memcpy(&code, src + 2 * index, 2);
        } else {
            code = ((const uint8_t *)src)[index];
        }
        uint32_t bits = lk_widen_bits(code, type);
        memcpy(dst + 4 * index, &bits, 4);
    }
}

#define LK_CAST_CODE
LK_DEFINE_CASTS(narrow)
LK_DEFINE_CASTS(widen)

const lk_kernels lk_portable_kernels = {
    .narrow = LK_CAST_TABLE(narrow),
    .widen = LK_CAST_TABLE(widen),
};
