/* unflatten and tile. */
#include "opset/notation.h"

NAME(x);
NAME(dim);
NAME(list);
NAME(known);
NAME(item);
NAME(at);
NAME(rank);
NAME(shape);
NAME(head);
NAME(tail);
NAME(target);
NAME(lengths);
NAME(loose);
NAME(aligned);
NAME(extra);
NAME(rest);

#define PART_OF(shape, start, stop) EMIT("Slice", shape, VECTOR(start), VECTOR(stop), VECTOR(N(0)))

/* An item for each integer of a list: the integer, or nothing if it is computed. */
static const lk_procedure known_items = PROCEDURE(
    "known_items", TAKES(list), RULE("a constant", KNOWN(CONSTANT(list)), CONSTANT(list)),
    RULE("a packed list", KNOWN(ITEMS(list)), EACH(item, ITEMS(list), CONSTANT(item))),
    RULE("a tensor, whose length may be known", OTHERWISE, TIMES(SIZE(list, N(0)), NOTHING)));

/* Stock's graph. Shape inference cannot see through it, so the result takes the traced sizes. */
static const lk_procedure reshape_opaquely = PROCEDURE(
    "reshape_opaquely", TAKES(x, dim, list),
    RULE("always", OTHERWISE, LET(rank, VECTOR(RANK(x))),
         LET(dim, EMIT("Mod", EMIT("Add", rank, dim), rank)), LET(shape, EMIT("Shape", x)),
         LET(head, EMIT("Slice", shape, VECTOR(N(0)), EMIT("Reshape", dim, VECTOR(N(1))))),
         LET(tail,
             EMIT("Slice", shape, EMIT("Reshape", EMIT("Add", dim, VECTOR(N(1))), VECTOR(N(1))),
                  VECTOR(N(INT64_MAX)))),
         CALL("reshape", x, JOIN(head, list, tail))));

/* Whether that Reshape gives the same, right sizes on every run. */
static const lk_procedure reshape_is_fixed = PROCEDURE(
    "reshape_is_fixed", TAKES(x, dim, target), RULE("a dynamic size", NOT(ALL_KNOWN(target)), N(0)),
    RULE("a size to infer", CONTAINS(target, N(-1)), ALL(KNOWN(SIZE(x, dim)), NEVER_EMPTY(target))),
    RULE("each 0 must copy a 0", OTHERWISE,
         NOT(CONTAINS(EACH(at, RANGE(N(0), LENGTH(target)),
                           ALL(EQUAL(ITEM(target, at), N(0)), DIFFERENT(SIZE(x, at), N(0)))),
                      N(1)))));

/* Reshape cannot infer a size of an empty tensor, so it is never given a -1. */
static const lk_procedure explicit_lengths = PROCEDURE(
    "explicit_lengths", TAKES(x, dim, list, known),
    RULE("all are given", WHEN(ALL_KNOWN(known), NOT(CONTAINS(known, N(-1)))), CONST(known)),
    RULE(
        "one may be left to infer", OTHERWISE, LET(lengths, JOIN(list)),
        LET(item, EMIT("ReduceProd", EMIT("Max", lengths, VECTOR(N(1))), WITH("keepdims_i", N(1)))),
        EMIT("Where", EMIT("Less", lengths, VECTOR(N(0))),
             EMIT("Div", RUNTIME_SIZE(x, VECTOR(dim)), item), lengths)));

/* Gives `x` the result's rank and a 0 wherever the result has one, which is then what Reshape
 * copies for a size of 0. `loose` lists the new dims that may be 0. */
static const lk_procedure align = PROCEDURE(
    "align", TAKES(x, dim, lengths, extra, loose), RULE("no new dims", NOT(extra), x),
    RULE("the old dim takes the place of the one that may be 0", LESS(LENGTH(loose), N(2)),
         EMIT("Unsqueeze", x,
              CONST(WITHOUT(RANGE(dim, ADD(ADD(dim, extra), N(1))),
                            ADD(dim, ANY(ITEM(loose, N(0)), N(0))))))),
    RULE("several may be 0", OTHERWISE,
         EMIT("Tile", USE(align, x, dim, lengths, extra, SLICE(loose, N(0), N(1))),
              JOIN(CONST(TIMES(dim, N(1))), EMIT("Min", lengths, VECTOR(N(1))),
                   CONST(TIMES(SUBTRACT(SUBTRACT(RANK(x), dim), N(1)), N(1)))))));

static const lk_procedure spread = PROCEDURE(
    "spread", TAKES(x, dim, lengths, known),
    /* torch's shape inference divides by zero on a Reshape of such a tensor. */
    RULE("a tensor that is always empty", ANY(CONTAINS(SIZES(x), N(0)), CONTAINS(known, N(0))),
         EMIT("Gather", x, FILLED(lengths, 0), AXIS(dim))),
    RULE("any other", OTHERWISE,
         LET(loose, WITHOUT(EACH(at, RANGE(N(0), LENGTH(known)),
                                 ITEM(LIST(NOTHING, at), NOT(POSITIVE(ITEM(known, at))))),
                            NOTHING)),
         LET(aligned, USE(align, x, dim, lengths, SUBTRACT(LENGTH(known), N(1)), loose)),
         LET(shape, EMIT("Shape", x)),
         CALL("reshape", aligned,
              JOIN(PART_OF(shape, N(0), dim), lengths,
                   PART_OF(shape, ADD(dim, N(1)), N(INT64_MAX))))));

/* A traced result falls back on its traced type. A scripted one would be left without a rank. */
static const lk_procedure typed = PROCEDURE(
    "typed", TAKES(item, x, target),
    RULE("traced, or only returned", ANY(KNOWN(RANK(SOURCE_OUTPUT)), IS_ONLY_RETURNED), item),
    RULE("scripted", OTHERWISE, SHAPED(item, x, target)));

/* The result's sizes. The one that is inferred is known only if the old dim is. */
static const lk_procedure unflattened_sizes = PROCEDURE(
    "unflattened_sizes", TAKES(x, dim, known),
    RULE("always", OTHERWISE, LET(rest, SIZE(x, dim)),
         EACH(item, WITHOUT(known, N(-1)), LET(rest, DIVIDE(rest, ANY(item, NOTHING)))),
         REPLACED(SIZES(x), dim, EACH(item, known, ITEM(LIST(item, rest), EQUAL(item, N(-1)))))));

/* `known`, with the traced size for each item that is computed but cannot vary. A later operator
 * may refuse a size that it is not told. Only the result's type relies on these. */
static const lk_procedure settled =
    PROCEDURE("settled", TAKES(list, known, dim),
              RULE("a packed list", KNOWN(ITEMS(list)),
                   EACH(at, RANGE(N(0), LENGTH(known)),
                        ITEM(LIST(ITEM(known, at), SIZE(SOURCE_OUTPUT, ADD(dim, at))),
                             ALL(UNKNOWN(ITEM(known, at)), IS_FIXED(ITEM(ITEMS(list), at)))))),
              RULE("any other", OTHERWISE, known));

/* A direct caller may give the dim as a vector of one item. */
#define CONSTANT_DIM ITEM(AS_LIST(CONSTANT(dim)), N(0))

static const lk_procedure unflatten = PROCEDURE(
    "unflatten", TAKES(x, dim, list, known),
    RULE("an unknown rank", UNKNOWN(RANK(x)),
         REFUSE("the input's rank must be known at export", x)),
    RULE("a computed dim, or a list of unknown length", ANY(UNKNOWN(CONSTANT_DIM), UNKNOWN(known)),
         SHAPED(USE(reshape_opaquely, x, dim, list), x,
                TIMES(ADD(SUBTRACT(RANK(x), N(1)), LENGTH(known)), NOTHING))),
    RULE("a static result",
         USE(reshape_is_fixed, x, CONSTANT_DIM, REPLACED(SIZES(x), CONSTANT_DIM, known)),
         USE(typed, USE(reshape_opaquely, x, dim, list), x,
             USE(unflattened_sizes, x, CONSTANT_DIM, known))),
    RULE("traced sizes that cannot vary",
         WHEN(NEVER_EMPTY(SIZES(SOURCE_OUTPUT)), HAS_FIXED_SHAPE(x), IS_FIXED(list)),
         USE(reshape_opaquely, x, dim, list)),
    RULE("a dynamic or empty result", OTHERWISE, LET(dim, FROM_FRONT(CONSTANT_DIM, x)),
         SHAPED(USE(spread, x, dim, USE(explicit_lengths, x, dim, list, known), known), x,
                USE(unflattened_sizes, x, dim, USE(settled, list, known, dim)))));

static const lk_procedure tile_in_branches = PROCEDURE(
    "tile_in_branches", TAKES(x, list),
    RULE("always", OTHERWISE, LET(shape, EMIT("Shape", x)),
         LET(extra, EMIT("Sub", EMIT("Size", shape), EMIT("Size", list))), LET(item, VECTOR(N(0))),
         LET(lengths, CALL("pad_repeats_if", EMIT("Greater", extra, item), list, extra)),
         LET(aligned, CALL("pad_shape_if", EMIT("Less", extra, item), x, shape, extra)),
         EMIT("Tile", aligned, CAST(lengths, T(INT64)))));

static const lk_procedure tiled_sizes = PROCEDURE(
    "tiled_sizes", TAKES(x, known, extra), RULE("an unknown rank", UNKNOWN(extra), NOTHING),
    RULE("a known rank", OTHERWISE, LET(target, ADD(TIMES(extra, N(1)), SIZES(x))),
         LET(known, ADD(TIMES(SUBTRACT(N(0), extra), N(1)), known)),
         EACH(at, RANGE(N(0), LENGTH(target)), MULTIPLY(ITEM(target, at), ITEM(known, at)))));

#define IS_TRACED_EMPTY(x)                                                                         \
    ANY(CONTAINS(SIZES(x), N(0)), CONTAINS(SIZES(ITEM(SOURCE_INPUTS, N(0))), N(0)))

/* `extra` is how many more repeats there are than dims. Stock's graph adds dims with a Reshape, and
 * inference then gives the result the input's rank, which misleads any node after it. */
static const lk_procedure tile = PROCEDURE(
    "tile", TAKES(x, list, known, extra),
    /* onnxruntime checks the Reshape of the branch that is not taken, and a size of 0 fails it. */
    RULE("no new dims, in a function or with fewer repeats than an empty tensor has dims",
         WHEN(LESS(extra, N(1)), ANY(IS_IN_A_FUNCTION, ALL(LESS(extra, N(0)), IS_TRACED_EMPTY(x)))),
         SHAPED(
             EMIT("Tile", x, JOIN(CONST(TIMES(SUBTRACT(N(0), extra), N(1))), CAST(list, T(INT64)))),
             x, USE(tiled_sizes, x, known, extra))),
    RULE("no new dims",
         ANY(LESS(extra, N(1)),
             ALL(UNKNOWN(RANK(x)), LESS(LENGTH(known), N(2)), NOT(IS_IN_A_FUNCTION))),
         USE(typed, USE(tile_in_branches, x, list), x, USE(tiled_sizes, x, known, extra))),
    /* torch's shape inference would have Expand turn a size of 0 into 1. */
    RULE("new dims on a tensor that is always empty", WHEN(KNOWN(extra), CONTAINS(SIZES(x), N(0))),
         SHAPED(EMIT("Tile", EMIT("Unsqueeze", x, CONST(RANGE(N(0), extra))), CAST(list, T(INT64))),
                x, USE(tiled_sizes, x, known, extra))),
    RULE("new dims, or an unknown rank", OTHERWISE, LET(rank, EMIT("Shape", list)),
         LET(aligned, EMIT("Expand", x, FILLED(rank, 1))),
         LET(rest, EMIT("Sub", EMIT("Shape", EMIT("Shape", aligned)), rank)),
         SHAPED(EMIT("Tile", aligned, JOIN(FILLED(rest, 1), CAST(list, T(INT64)))), x,
                USE(tiled_sizes, x, known, extra))));

const lk_operator lk_reshape_operators[] = {
    {"aten::unflatten", TAKES(x, dim, list), USE(unflatten, x, dim, list, USE(known_items, list))},
    {"aten::tile", TAKES(x, list),
     STEPS(LET(known, USE(known_items, list)),
           USE(tile, x, list, known, SUBTRACT(LENGTH(known), RANK(x))))},
    {0},
};
