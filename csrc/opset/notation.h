/* How rules are written. Only the files of rules include this, since its names are short. */
#ifndef LK_OPSET_NOTATION_H
#define LK_OPSET_NOTATION_H

#include "opset/rule.h"

extern const lk_operator lk_reduce_operators[];
extern const lk_operator lk_split_operators[];
extern const lk_operator lk_select_operators[];
extern const lk_operator lk_reshape_operators[];
extern const lk_operator lk_repeat_operators[];
extern const lk_operator lk_quantize_operators[];

/* The procedures that serve more than one file. */
extern const lk_procedure lk_split;
extern const lk_procedure lk_unbind;
/* These serve both exporters. */
extern const lk_procedure lk_diagonal;
extern const lk_procedure lk_fake_quantize;
extern const lk_procedure lk_gather_repeats;
extern const lk_procedure lk_run_indices;
extern const lk_procedure lk_softmax;
extern const lk_procedure lk_vector_norm;

#define TERMS(...) ((const lk_term *const[]){__VA_ARGS__, NULL})
#define TERM(what, ...) (&(const lk_term){.kind = LK_TERM_##what, __VA_ARGS__})

/* ---- Declarations */

#define NAME(name) static const lk_term name[] = {{.kind = LK_TERM_NAME, .text = #name}}
#define TAKES(...) TERMS(__VA_ARGS__)
#define DECODED(name) TERM(DECODED, .operands = TERMS(name))
#define PROCEDURE(title, takes, ...)                                                               \
    {                                                                                              \
        title, takes, (const lk_rule[]) { __VA_ARGS__, {0} }                                       \
    }
#define RULE(title, guard, ...) {title, guard, STEPS(__VA_ARGS__)}
#define WHEN(...) ALL(__VA_ARGS__)
#define OTHERWISE NULL

/* ---- Steps. All but EMIT_NAMED and CALL_NAMED take a plain string first. */

#define STEPS(...) TERM(STEPS, .operands = TERMS(__VA_ARGS__))
#define LET(name, term) TERM(LET, .operands = TERMS(name, term))
#define EACH(name, list, ...) TERM(EACH, .operands = TERMS(name, list, STEPS(__VA_ARGS__)))
#define USE(used, ...) TERM(USE, .procedure = &(used), .operands = TERMS(__VA_ARGS__))
#define EMIT_NAMED(...) TERM(EMIT, .operands = TERMS(__VA_ARGS__))
#define EMIT(name, ...) EMIT_NAMED(TEXT(name), __VA_ARGS__)
#define WITH(attribute, term) TERM(ATTRIBUTE, .text = (attribute), .operands = TERMS(term))
#define CALL_NAMED(...) TERM(CALL, .operands = TERMS(__VA_ARGS__))
#define CALL(name, ...) CALL_NAMED(TEXT(name), __VA_ARGS__)
#define REFUSE(cause, value) TERM(REFUSE, .text = (cause), .operands = TERMS(value))

/* ---- Literals */

#define NOTHING TERM(NOTHING, .number = 0)
#define N(integer) TERM(INTEGER, .number = (integer))
#define R(value) TERM(REAL, .real = (value))
#define TEXT(string) TERM(TEXT, .text = (string))
#define LIST(...) TERM(LIST, .operands = TERMS(__VA_ARGS__))
#define EMPTY_LIST LIST(NULL)
#define T(type) N(LK_ONNX_##type)

/* ---- Facts, which rule.h explains */

#define FACT(name, ...) TERM(FACT, .number = LK_FACT_##name, .operands = TERMS(__VA_ARGS__))
#define ALL(...) TERM(ALL, .operands = TERMS(__VA_ARGS__))
#define ANY(...) TERM(ANY, .operands = TERMS(__VA_ARGS__))
#define KNOWN(a) FACT(KNOWN, a)
#define NOT(a) FACT(NOT, a)
#define EQUAL(a, b) FACT(EQUAL, a, b)
#define LESS(a, b) FACT(LESS, a, b)
#define ADD(a, b) FACT(ADD, a, b)
#define SUBTRACT(a, b) FACT(SUBTRACT, a, b)
#define MULTIPLY(a, b) FACT(MULTIPLY, a, b)
#define DIVIDE(a, b) FACT(DIVIDE, a, b)
#define REMAINDER(a, b) FACT(REMAINDER, a, b)
#define RATIO(a, b) FACT(RATIO, a, b)
#define IS_NUMBER(a) FACT(IS_NUMBER, a)
#define IS_REAL(a) FACT(IS_REAL, a)
#define IS_LIST(a) FACT(IS_LIST, a)
#define AS_LIST(a) FACT(AS_LIST, a)
#define LENGTH(list) FACT(LENGTH, list)
#define RANGE(start, stop) FACT(RANGE, start, stop)
#define ITEM(list, index) FACT(ITEM, list, index)
#define SLICE(list, start, stop) FACT(SLICE, list, start, stop)
#define REPLACED(list, index, items) FACT(REPLACED, list, index, items)
#define WITHOUT(list, item) FACT(WITHOUT, list, item)
#define CONTAINS(list, item) FACT(CONTAINS, list, item)
#define GIVEN(argument) FACT(GIVEN, argument)
#define SIZES(value) FACT(SIZES, value)
#define TYPE(value) FACT(TYPE, value)
#define CONSTANT(value) FACT(CONSTANT, value)
#define ITEMS(value) FACT(ITEMS, value)
#define READERS(value) FACT(READERS, value)
#define SHAPED(value, like, sizes) FACT(SHAPED, value, like, sizes)
#define TENSOR(data, type) FACT(TENSOR, data, type)
#define OPSET FACT(OPSET, NULL)
#define SOURCE_INPUTS FACT(SOURCE_INPUTS, NULL)
#define SOURCE_OUTPUT FACT(SOURCE_OUTPUT, NULL)
#define ONNX_TYPE(dtype) FACT(ONNX_TYPE, dtype)
#define PROMOTED(a, b) FACT(PROMOTED, a, b)
#define DEFAULT_FLOAT FACT(DEFAULT_FLOAT, NULL)

/* ---- Guards and facts that are made of those */

#define UNKNOWN(a) NOT(KNOWN(a))
#define DIFFERENT(a, b) NOT(EQUAL(a, b))
#define POSITIVE(a) LESS(N(0), a)
#define ONE_OF(a, ...) CONTAINS(LIST(__VA_ARGS__), a)
#define TIMES(count, item) MULTIPLY(LIST(item), count)
#define FROM(list, start) SLICE(list, start, N(INT32_MAX))
#define RANK(value) LENGTH(SIZES(value))
#define SIZE(value, dim) ITEM(SIZES(value), dim)
#define OTHER_SIZES(value, dim) REPLACED(SIZES(value), dim, EMPTY_LIST)
#define SIZES_WITH(value, dim, size) REPLACED(SIZES(value), dim, LIST(size))
#define FROM_FRONT(dim, value) REMAINDER(dim, RANK(value))
#define IS_SCALAR(value) EQUAL(RANK(value), N(0))
#define ALL_KNOWN(list) ALL(KNOWN(list), NOT(CONTAINS(list, NOTHING)))
/* Reshape reads a size of 0 as "copy", and cannot infer a size beside it. */
#define NEVER_EMPTY(sizes) ALL(ALL_KNOWN(sizes), NOT(CONTAINS(sizes, N(0))))
/* The same in every run, whether or not inference has worked it out. */
#define IS_FIXED(value) CALL("is_fixed", value)
#define HAS_FIXED_SHAPE(value) CALL("has_fixed_shape", value)
/* The node's module becomes an ONNX function, whose calls would all share one call's subgraphs. */
#define IS_IN_A_FUNCTION TERM(CALL, .operands = TERMS(TEXT("is_in_a_function")))
/* No node depends on the type that inference gives the result. */
#define IS_ONLY_RETURNED NOT(WITHOUT(READERS(SOURCE_OUTPUT), TEXT("prim::Return")))
#define IS_FLOATING(type) ONE_OF(type, T(FLOAT), T(DOUBLE), T(FLOAT16), T(BFLOAT16))
/* onnxruntime's SplitToSequence lacks the narrow integers, and ONNX's lacks bfloat16. */
#define SPLITS_TO_SEQUENCE(value) NOT(ONE_OF(TYPE(value), T(UINT8), T(INT8), T(INT16), T(BFLOAT16)))

/* ---- Common nodes */

#define CONST_OF(data, type) EMIT("Constant", WITH("value_t", TENSOR(data, type)))
#define CONST(data) CONST_OF(data, T(INT64))
#define VECTOR(...) CONST(LIST(__VA_ARGS__))
#define CAST(value, type) EMIT("Cast", value, WITH("to_i", type))
#define AXIS(dim) WITH("axis_i", dim)
#define OUTPUTS(count) WITH("outputs", count)
#define JOIN(...) EMIT("Concat", __VA_ARGS__, AXIS(N(0)))
#define UNSQUEEZE(value, axis) EMIT("Unsqueeze", value, VECTOR(axis))
#define SQUEEZE(value, axis) EMIT("Squeeze", value, VECTOR(axis))
/* torch folds a Squeeze without axes to its input, so that a vector would stay one. */
#define AS_SCALAR(single) EMIT("Reshape", single, CONST(EMPTY_LIST))
/* A scalar index gives a scalar, and a vector gives a vector. */
#define PICK(value, index) EMIT("Gather", value, index, AXIS(N(0)))
#define RUNTIME_SIZE(value, index) PICK(EMIT("Shape", value), index)
#define COUNT_TO(stop) EMIT("Range", CONST(N(0)), stop, CONST(N(1)))
#define FILLED(shape, integer)                                                                     \
    EMIT("ConstantOfShape", shape, WITH("value_t", TENSOR(LIST(N(integer)), T(INT64))))

#endif
