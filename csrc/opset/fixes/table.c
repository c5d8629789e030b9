#include "opset/fixes/notation.h"

const lk_fix *const lk_fixes[] = {
    lk_shape_fixes,
    lk_arithmetic_fixes,
    lk_function_fixes,
    lk_reduction_fixes,
    lk_indexing_fixes,
    lk_creation_fixes,
    lk_layer_fixes,
    lk_pooling_fixes,
    lk_attention_fixes,
    lk_recurrent_fixes,
    NULL,
};
