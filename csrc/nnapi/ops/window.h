/* What convolutions and pools share: a window that slides over the height (0) and width (1). */
#ifndef LK_NNAPI_OPS_WINDOW_H
#define LK_NNAPI_OPS_WINDOW_H

#include "nnapi/sizes.h"

typedef struct {
    nn_size extent; /* from its first cell to its last */
    nn_size stride;
    nn_size before;
    nn_size after;
} nn_window;

/* At how many places the window fits along an axis of this size. */
static inline nn_size nn_window_places(nn_model *model, const nn_window *window, nn_size size) {
    const nn_size padded = nn_add(model, nn_add(model, size, window->before), window->after);
    const nn_size room = nn_subtract(model, padded, window->extent);
    return nn_plus(model, nn_floor_divide(model, room, window->stride), 1);
}

/* Left, right, top and bottom padding, and then the strides, width first. */
static inline void nn_feed_windows(nn_model *model, const nn_window windows[2]) {
    for (int axis = 2; axis-- > 0;) {
        nn_feed_size(model, windows[axis].before);
        nn_feed_size(model, windows[axis].after);
    }
    nn_feed_size(model, windows[1].stride);
    nn_feed_size(model, windows[0].stride);
}

#endif
