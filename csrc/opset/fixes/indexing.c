/* Operators that pick or place elements by index. */
#include "opset/fixes/notation.h"

NAME(op);
NAME(result);
NAME(self);
NAME(x);
NAME(src);
NAME(value);
NAME(dim);
NAME(axis);
NAME(index);
NAME(indices);
NAME(listed);
NAME(places);
NAME(reduce);
NAME(include_self);
NAME(count);
NAME(offset);
NAME(dim1);
NAME(dim2);
NAME(repeats);
NAME(output_size);
NAME(boundaries);
NAME(right);
NAME(low);
NAME(high);
NAME(middle);
NAME(step);
NAME(weight);
NAME(offsets);
NAME(mode);
NAME(per_sample_weights);
NAME(include_last_offset);
NAME(padding_idx);
NAME(bags);

#define SCATTER(into, updates, how)                                                                \
    EMIT("ScatterElements", into, index, updates, AXIS(dim), WITH("reduction_s", TEXT(how)))
#define SPREAD(number) FULL(number, x, Shape(index))
#define VECTOR_IF_SCALAR(item) IF(IS_SCALAR(item), FLAT(item), item)
#define REDUCES(...) ONE_OF(reduce, __VA_ARGS__)

/* Without `include_self`, a place that gets an update starts from that update. */
static const lk_procedure scatter_by =
    PROCEDURE("scatter_by", TAKES(x, dim, index, src, reduce, include_self),
              RULE("no reduction", UNKNOWN(reduce), SCATTER(x, src, "none")),
              RULE("the mean", REDUCES(TEXT("mean")),
                   LET(count, SCATTER(FULL(include_self, x, Shape(x)), SPREAD(N(1)), "add")),
                   LET(x, USE(scatter_by, x, dim, index, src, TEXT("sum"), include_self)),
                   LET(count, Max(count, N(1))),
                   IF(IS_FLOAT(x), Div(x, count), Div(Sub(x, Mod(x, count)), count))),
              RULE("a sum", REDUCES(TEXT("sum"), TEXT("add")),
                   SCATTER(IF(include_self, x, SCATTER(x, SPREAD(N(0)), "none")), src, "add")),
              RULE("a product", REDUCES(TEXT("prod"), TEXT("multiply")),
                   SCATTER(IF(include_self, x, SCATTER(x, SPREAD(N(1)), "none")), src, "mul")),
              RULE("an extreme", OTHERWISE, LET(x, IF(include_self, x, SCATTER(x, src, "none"))),
                   IF(REDUCES(TEXT("amax")), SCATTER(x, src, "max"), SCATTER(x, src, "min"))));

/* torch takes the updates from the corner of a larger tensor. */
static const lk_procedure updates_for = PROCEDURE(
    "updates_for", TAKES(src, index, x),
    RULE("one number", NOT(RANK(src)), FULL(src, x, Shape(index))),
    RULE("a tensor", OTHERWISE, EMIT("Slice", LIKE(src, x), TIMES(RANK(src), N(0)), Shape(index))));

/* Each mask becomes the indices of its true elements, one vector for each of its dims. */
static const lk_procedure without_masks = PROCEDURE(
    "without_masks", TAKES(indices),
    RULE("always", OTHERWISE, LET(listed, EMPTY_LIST),
         EACH(index, indices, LET(places, ALL(IS_BOOL(index), EMIT("NonZero", index))),
              LET(listed,
                  ADD(listed, IF(places,
                                 EACH(axis, AXES_OF(index),
                                      CALL("shaped", PICK(places, axis), index, LIST(NOTHING))),
                                 LIST(index))))),
         listed));

/* Bisects for all elements at once. Both ends move by halves, so 40 steps serve any vector. */
static const lk_procedure bucket_of = PROCEDURE(
    "bucket_of", TAKES(x, boundaries, right),
    RULE("always", OTHERWISE, LET(count, EXTENT(boundaries, N(0))),
         LET(boundaries, Concat(N(0), boundaries, LIKE(LIST(N(0)), boundaries))),
         LET(low, CALL("shaped", Expand(AS(N(0), T(INT64)), Shape(x)), x, SIZES(x))),
         LET(step, CALL("begin_scan", LIST(low, Add(low, count)), UP_TO(N(40)))),
         LET(low, ITEM(step, N(0))), LET(high, ITEM(step, N(1))),
         LET(middle, Div(Add(low, high), N(2))), LET(value, PICK(boundaries, middle)),
         LET(value, IF(right, Greater(value, x), EMIT("GreaterOrEqual", value, x))),
         LET(step,
             CALL("end_scan",
                  LIST(Where(value, low, Min(Add(middle, N(1)), high)), Where(value, middle, high)),
                  ITEM(step, N(2)), N(0))),
         ITEM(step, N(0))));

#define HAS_MASK SOME(index, indices, IS_BOOL(index))
#define HAS_SCALAR_MASK SOME(index, indices, ALL(IS_BOOL(index), IS_SCALAR(index)))
#define IS_LARGER_THAN_INDEX ALL(RANK(src), NOT(CALL("have_one_shape", src, index)))
#define BAG_ROWS(item) Expand(ALONG(item, N(1)), Shape(x))

const lk_fix lk_indexing_fixes[] = {
    FIX("diagonal", "diagonal diagonal_copy",
        "multiplies by a mask, so an infinity or NaN off the diagonal gives NaN",
        WHEN(IS_FLOAT(self), IS_NUMBER(offset)), USE(lk_diagonal, self, offset, dim1, dim2)),
    FIX("diagonal", "diagonal_scatter", "fails to decompose it, as in a write to a diagonal",
        IS_NUMBER(offset), LET(places, RESHAPE(UP_TO(EMIT("Size", self)), Shape(self))),
        LET(places,
            USE(lk_diagonal, CALL("shaped", places, self, SIZES(self)), offset, dim1, dim2)),
        RESHAPE(EMIT("ScatterElements", FLAT(self), FLAT(places), FLAT(LIKE(src, self))),
                Shape(self))),
    FIX("scatter",
        "scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_add "
        "scatter_reduce.two",
        "takes `mean` for an assignment, loses an infinity without `include_self`, is invalid for "
        "a scalar or "
        "for updates that are larger than the index, and refuses `reduce=`",
        ANY(IS_SCALAR(self), IS_EMPTY(index), IS_LARGER_THAN_INDEX, IS_VALUE(value),
            REDUCES(TEXT("mean"), TEXT("add"), TEXT("multiply")),
            ALL(REDUCES(TEXT("amax"), TEXT("amin")), NOT(include_self), IS_FLOAT(self))),
        IF(IS_EMPTY(index), self,
           STEPS(LET(x, VECTOR_IF_SCALAR(self)), LET(x, WIDE(x)),
                 LET(index, VECTOR_IF_SCALAR(index)),
                 LET(src, USE(updates_for, IF(KNOWN(src), src, value), index, x)),
                 LET(x, USE(scatter_by, x, dim, index, src,
                            IF(IS_OP("scatter_add"), TEXT("sum"), reduce),
                            ANY(include_self, UNKNOWN(include_self)))),
                 IF(IS_SCALAR(self), RESHAPE(x, EMPTY_LIST), x)))),
    FIX("mask_among_indices", "index.Tensor _unsafe_index.Tensor",
        "takes integer indices beside a mask for masks, and drops the indices after a mask of "
        "several dims",
        WHEN(HAS_MASK, NOT(HAS_SCALAR_MASK), LESS(N(1), LENGTH(indices)),
             SOME(index, indices,
                  ALL(KNOWN(index), ANY(NOT(IS_BOOL(index)), LESS(N(1), RANK(index)))))),
        STOCK(self, USE(without_masks, indices))),
    FIX("mask_among_indices", "index_put _unsafe_index_put",
        "refuses a mask after a slice, or beside other indices",
        WHEN(HAS_MASK, NOT(HAS_SCALAR_MASK),
             SOME(index, indices,
                  ALL(LESS(N(1), LENGTH(indices)),
                      ANY(NOT(IS_BOOL(index)), LESS(N(1), RANK(index)))))),
        STOCK(self, USE(without_masks, indices))),
    FIX("scalar_index", "nonzero", "gives the indices of a scalar a column", IS_SCALAR(self),
        Expand(AS(N(0), T(INT64)), LIST(CAST(CAST(self, T(BOOL)), T(INT64)), N(0)))),
    FIX("scalar_index", "take", "refuses a scalar index", ALWAYS, PICK(FLAT(self), index)),
    FIX("repeat_interleave", "repeat_interleave.self_int",
        "puts a dynamic count on the wrong axis, and is invalid for an empty tensor",
        ANY(IS_VALUE(repeats), IS_EMPTY(self), IS_EMPTY(result)),
        USE(lk_gather_repeats, IF(KNOWN(dim), self, FLAT(self)), AS(repeats, T(INT64)),
            ANY(dim, N(0)))),
    FIX("repeat_interleave", "repeat_interleave.Tensor",
        "refuses `output_size`, and fails for no counts",
        ANY(KNOWN(output_size), IS_EMPTY(repeats)), USE(lk_run_indices, AS(repeats, T(INT64)))),
    FIX("bucketize", "bucketize.Tensor",
        "bisects only as deep as the traced length needs, and refuses a scalar", ALWAYS,
        LET(x, IF(IS_FLOAT(self), WIDE(self), self)),
        IF(EQUAL(TYPE(x), TYPE(boundaries)), USE(bucket_of, x, boundaries, right),
           USE(bucket_of, AS(self, T(DOUBLE)), AS(boundaries, T(DOUBLE)), right))),
    FIX("double_precision", "embedding_bag embedding_bag.padding_idx",
        "adds the rows of float64 in float32",
        WHEN(IS_DOUBLE(weight), NOT(ANY(IS_USED(1), IS_USED(2), IS_USED(3)))),
        LET(x, PICK(weight, indices)),
        LET(x, IF(per_sample_weights, Mul(x, ALONG(per_sample_weights, N(1))), x)),
        LET(count, Sub(EXTENT(offsets, N(0)), include_last_offset)),
        LET(bags,
            Sub(USE(bucket_of, UP_TO(EXTENT(indices, N(0))), AS(offsets, T(INT64)), N(1)), N(1))),
        /* Padding goes to a bag beyond the last. */
        LET(bags, IF(KNOWN(padding_idx),
                     Where(Equal(AS(indices, T(INT64)), Mod(padding_idx, EXTENT(weight, N(0)))),
                           count, bags),
                     bags)),
        LET(x, USE(scatter_by, FULL(N(0), x, LIST(Add(count, N(1)), EXTENT(weight, N(1)))), N(0),
                   BAG_ROWS(bags), x, ITEM(LIST(TEXT("sum"), TEXT("mean"), TEXT("amax")), mode),
                   N(0))),
        LIST(Slice(x, N(0), count, N(0)), bags, bags, bags)),
    {0},
};
