#include "python/tracing/tracing.h"

#include "python/areas.h"

int lk_add_tracing_area(PyObject *module) {
    return lk_add_arguments(module) && lk_add_keys(module) && lk_add_names(module) &&
                   lk_add_sizes(module)
               ? 0
               : -1;
}
