/* scaled_dot_product_attention. */
#include "opset/fixes/notation.h"

NAME(query);
NAME(key);
NAME(value);
NAME(attn_mask);
NAME(dropout_p);
NAME(is_causal);
NAME(scale);
NAME(enable_gqa);
NAME(x);
NAME(scores);
NAME(seen);
NAME(heads);

#define LAST_TWO_SWAPPED(tensor)                                                                   \
    ADD(RANGE(N(0), SUBTRACT(RANK(tensor), N(2))),                                                 \
        LIST(SUBTRACT(RANK(tensor), N(1)), SUBTRACT(RANK(tensor), N(2))))

/* A group of the query's heads shares each of its heads. */
static const lk_procedure shared_heads =
    PROCEDURE("shared_heads", TAKES(x, query, enable_gqa),
              RULE("grouped queries", enable_gqa, LET(heads, EXTENT(query, N(-3))),
                   Gather(x, Div(UP_TO(heads), Div(heads, EXTENT(x, N(-3)))), N(-3))),
              RULE("a head for each", OTHERWISE, x));

/* Softmax gives NaN for a row of -inf, where torch's attention gives zeros. */
static const lk_procedure attention = PROCEDURE(
    "attention", TAKES(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa),
    RULE(
        "always", OTHERWISE, LET(query, WIDE(query)),
        LET(scale, IF(KNOWN(scale), LIKE(scale, query),
                      EMIT("Reciprocal", Sqrt(LIKE(EXTENT(query, N(-1)), query))))),
        LET(x, Transpose(USE(shared_heads, LIKE(key, query), query, enable_gqa),
                         LAST_TWO_SWAPPED(key))),
        LET(scores, MatMul(Mul(query, scale), x)),
        LET(seen, IF(is_causal,
                     Not(Less(ALONG(UP_TO(EXTENT(query, N(-2))), N(1)), UP_TO(EXTENT(key, N(-2))))),
                     ALL(IS_BOOL(attn_mask), attn_mask))),
        LET(scores, IF(seen, Where(seen, scores, NEGATED(INFINITE)),
                       IF(attn_mask, Add(scores, LIKE(attn_mask, query)), scores))),
        LET(x, EMIT("Softmax", scores, AXIS(N(-1)))),
        LET(x,
            IF(attn_mask,
               Where(Equal(Reduce("Max", scores, LIST(N(-1)), N(1)), NEGATED(INFINITE)), N(0), x),
               x)),
        LET(x, IF(dropout_p,
                  ITEM(EMIT("Dropout", x, AS(dropout_p, T(FLOAT)), N(1), OUTPUTS(N(2))), N(0)), x)),
        MatMul(x, USE(shared_heads, LIKE(value, query), query, enable_gqa))));

#define ATTEND USE(attention, query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)

const lk_fix lk_attention_fixes[] = {
    FIX("attention", "scaled_dot_product_attention",
        "refuses any rank but 4, gives NaN for a negative `scale`, and ignores `dropout_p`",
        ANY(SOME(x, LIST(query, key, value), DIFFERENT(RANK(x), N(4))), IS_NEGATIVE(scale),
            dropout_p),
        ATTEND),
    FIX("exact_attention", "scaled_dot_product_attention",
        "gives NaN or the mean of the values for a query that may see no key, where torch gives "
        "zeros",
        KNOWN(attn_mask), ATTEND),
    {0},
};
