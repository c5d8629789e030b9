/* Reads a model file into a skeleton, and steps over its weights without reading them. */
#ifndef LK_ONNX_SCAN_H
#define LK_ONNX_SCAN_H

#include "onnx/schema.h"

/* Appends the model to `skeleton`, which the caller frees. Numbers that take `smallest` bytes or
 * more give way to a raw_data of the marker and three little-endian 64-bit integers: the number of
 * the field that held them, their offset in the file, and their size. */
bool lk_onnx_scan(int file, size_t file_size, const uint8_t marker[LK_MARKER_SIZE], size_t smallest,
                  lk_buffer *skeleton, lk_status *status);

/* The same, for a caller that must agree with protobuf's parsers on any file. It refuses a file
 * whose skeleton a parser might read in another way, and one that would keep over `largest` bytes.
 * Sparse tensors keep their numbers. */
bool lk_onnx_scan_exactly(int file, size_t file_size, const uint8_t marker[LK_MARKER_SIZE],
                          size_t smallest, size_t largest, lk_buffer *skeleton, lk_status *status);

#endif
