/* The model as the 32-bit words that PyTorch's NNAPI loader reads. */
#ifndef LK_NNAPI_BLOB_H
#define LK_NNAPI_BLOB_H

#include "nnapi/model.h"

size_t nn_blob_size(const nn_model *model);

/* Fills nn_blob_size bytes, and ends the script with the lines that put flexible sizes in place. */
bool nn_write_blob(nn_model *model, char *blob);

#endif
