/* What the default exporter's fixes add to opset/notation.h.
 *
 * A fix reads the call's arguments by the names in torch's schema. An argument is a graph value, a
 * number, a text, a list of those, or nothing. `op` is the operator as the fix lists it, and
 * `result` has the type and the sizes of torch's first result, to which the fix's own is cast.
 *
 * A number among a node's inputs takes the type of the others, and a list becomes a vector. A node
 * whose operator lacks a type computes in a wider one. Nodes are those of opset 18. */
#ifndef LK_OPSET_FIXES_NOTATION_H
#define LK_OPSET_FIXES_NOTATION_H

#include "opset/notation.h"

#include <math.h>

extern const lk_fix lk_arithmetic_fixes[];
extern const lk_fix lk_attention_fixes[];
extern const lk_fix lk_creation_fixes[];
extern const lk_fix lk_function_fixes[];
extern const lk_fix lk_indexing_fixes[];
extern const lk_fix lk_layer_fixes[];
extern const lk_fix lk_pooling_fixes[];
extern const lk_fix lk_recurrent_fixes[];
extern const lk_fix lk_reduction_fixes[];
extern const lk_fix lk_shape_fixes[];

#define FIX(name, operators, fault, guard, ...) {name, operators, fault, guard, STEPS(__VA_ARGS__)}
#define ALWAYS N(1)
#define IF(condition, then, otherwise) ITEM(ANY(ALL(condition, LIST(then)), LIST(otherwise)), N(0))

#define INFINITE R(HUGE_VAL)
#define PI 3.14159265358979323846

/* ---- Helpers, which are methods of the classes in onnx/_fixes/ */

/* Stock's lowering, with these in place of the call's first arguments. */
#define STOCK(...) CALL("stock", __VA_ARGS__)
#define IS_USED(position) CALL("is_used", N(position))
/* A value of this type, from a number, a list or another value. */
#define AS(item, type) CALL("value_of", item, type)
#define RESHAPE(value, sizes) CALL("reshape", value, sizes)

/* ---- Guards */

#define IS_OP(name) EQUAL(op, TEXT(name))
#define IS_VALUE(item) KNOWN(TYPE(item))
#define IS_HALF(value) ONE_OF(TYPE(value), T(FLOAT16), T(BFLOAT16))
#define IS_DOUBLE(value) EQUAL(TYPE(value), T(DOUBLE))
#define IS_FLOAT(value) IS_FLOATING(TYPE(value))
#define IS_INTEGER(value) ONE_OF(TYPE(value), T(UINT8), T(INT8), T(INT16), T(INT32), T(INT64))
#define IS_BOOL(value) EQUAL(TYPE(value), T(BOOL))
#define IS_EMPTY(value) CONTAINS(SIZES(value), N(0))
#define IS_NEGATIVE(item) ALL(IS_NUMBER(item), LESS(item, N(0)))
/* Whether a condition holds for some item of a list. */
#define SOME(name, list, condition) CONTAINS(EACH(name, list, NOT(NOT(condition))), N(1))
#define AXES_OF(value) RANGE(N(0), RANK(value))
#define NEGATED(number) SUBTRACT(N(0), number)
#define MAGNITUDE(number) IF(LESS(number, N(0)), NEGATED(number), number)
/* torch lets one number stand for all the axes of a window. */
#define PER_AXIS(list, count) IF(EQUAL(LENGTH(list), N(1)), MULTIPLY(list, count), list)

/* ---- Nodes, by their names in ONNX */

#define Abs(x) EMIT("Abs", x)
#define Add(x, y) EMIT("Add", x, y)
#define And(x, y) EMIT("And", x, y)
#define Concat(axis, ...) EMIT("Concat", __VA_ARGS__, AXIS(axis))
#define Div(x, y) EMIT("Div", x, y)
#define Equal(x, y) EMIT("Equal", x, y)
#define Exp(x) EMIT("Exp", x)
#define Expand(x, sizes) EMIT("Expand", x, sizes)
#define Floor(x) EMIT("Floor", x)
#define Gather(x, indices, axis) EMIT("Gather", x, indices, AXIS(axis))
#define Greater(x, y) EMIT("Greater", x, y)
#define IsInf(x) EMIT("IsInf", x)
#define IsNaN(x) EMIT("IsNaN", x)
#define Less(x, y) EMIT("Less", x, y)
#define Log(x) EMIT("Log", x)
#define MatMul(x, y) EMIT("MatMul", x, y)
#define Max(x, y) EMIT("Max", x, y)
#define Min(x, y) EMIT("Min", x, y)
#define Mod(x, y) EMIT("Mod", x, y)
#define Mul(x, y) EMIT("Mul", x, y)
#define Neg(x) EMIT("Neg", x)
#define Not(x) EMIT("Not", x)
#define Or(x, y) EMIT("Or", x, y)
#define Reduce(name, x, axes, keep) EMIT("Reduce" name, x, axes, WITH("keepdims_i", keep))
#define Shape(x) EMIT("Shape", x)
#define Slice(x, start, end, axis) EMIT("Slice", x, LIST(start), LIST(end), LIST(axis))
#define Sqrt(x) EMIT("Sqrt", x)
#define Sub(x, y) EMIT("Sub", x, y)
#define Transpose(x, order) EMIT("Transpose", x, WITH("perm_i", order))
#define Where(condition, x, y) EMIT("Where", condition, x, y)

/* ---- Common values */

#define LIKE(item, value) AS(item, TYPE(value))
/* torch computes with 16-bit floats in float32. */
#define WIDE(value) IF(IS_HALF(value), CAST(value, T(FLOAT)), value)
#define FLAT(value) RESHAPE(value, LIST(N(-1)))
#define EXTENT(value, axis) RUNTIME_SIZE(value, axis)
#define SHAPE_FROM(value, start) EMIT("Shape", value, WITH("start_i", start))
#define SHAPE_TO(value, end) EMIT("Shape", value, WITH("end_i", end))
#define UP_TO(stop) EMIT("Range", N(0), stop, N(1))
#define FULL(number, like, shape) Expand(LIKE(number, like), shape)
/* Reshapes a vector to broadcast along one axis, which has this many after it. */
#define ALONG(vector, later) RESHAPE(vector, ADD(LIST(N(-1)), TIMES(later, N(1))))

#endif
