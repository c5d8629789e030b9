#include <string.h>

#include "opset/notation.h"

const lk_operator *const lk_opset13[] = {
    lk_reduce_operators,
    lk_split_operators,
    lk_select_operators,
    lk_reshape_operators,
    lk_repeat_operators,
    lk_quantize_operators,
    NULL,
};

const lk_operator *lk_opset13_find(const char *name) {
    for (const lk_operator *const *file = lk_opset13; *file; file++) {
        for (const lk_operator *candidate = *file; candidate->name; candidate++) {
            if (strcmp(candidate->name, name) == 0) {
                return candidate;
            }
        }
    }
    return NULL;
}
