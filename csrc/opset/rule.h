/* Lowering rules as data, for both ONNX exporters. python/opset/interpreter.c runs them, and
 * notation.h is how they are written.
 *
 * A term evaluates to a graph value, a number, a text, a list, or nothing, which also stands for
 * "not known at export". Operands are evaluated from left to right. That order matters: the names
 * in a model come from the order in which nodes are made, dead ones included.
 *
 * Each array here ends with a null or zeroed element. */
#ifndef LK_OPSET_RULE_H
#define LK_OPSET_RULE_H

#include <stddef.h>
#include <stdint.h>

typedef enum {
    LK_TERM_NAME,      /* a parameter or a local; its address is its identity */
    LK_TERM_NOTHING,   /* None */
    LK_TERM_INTEGER,   /* `number` */
    LK_TERM_REAL,      /* `real` */
    LK_TERM_TEXT,      /* `text` */
    LK_TERM_LIST,      /* of the operands */
    LK_TERM_FACT,      /* the lk_fact in `number`, of the operands */
    LK_TERM_ALL,       /* stops at the first false operand */
    LK_TERM_ANY,       /* stops at the first true operand */
    LK_TERM_STEPS,     /* each operand in turn; the last gives the result */
    LK_TERM_LET,       /* binds operand 0 to operand 1 */
    LK_TERM_EACH,      /* the list of operand 2, with operand 0 bound to each item of operand 1 */
    LK_TERM_EMIT,      /* a node: its operator, then inputs (an EACH gives several), attributes */
    LK_TERM_ATTRIBUTE, /* of a node: `text` with stock's type suffix, and operand 0 */
    LK_TERM_USE,       /* `procedure`, given the operands */
    LK_TERM_CALL,   /* the Python helper that operand 0 names or is, given the graph and the rest */
    LK_TERM_REFUSE, /* an error: the cause is `text`, and the value at fault operand 0 */
    LK_TERM_DECODED, /* an operator's parameter, operand 0, that must be a constant or None */
    LK_TERM_KIND_COUNT,
} lk_term_kind;

/* What is worked out at export. Unless it says otherwise, a fact of nothing is nothing. */
typedef enum {
    LK_FACT_KNOWN, /* (a): whether it is something */
    LK_FACT_NOT,   /* (a): true of nothing */
    LK_FACT_EQUAL, /* (a, b): nothing equals only nothing */
    LK_FACT_LESS,
    LK_FACT_ADD, /* also joins lists */
    LK_FACT_SUBTRACT,
    LK_FACT_MULTIPLY, /* also repeats a list */
    LK_FACT_DIVIDE,   /* rounds down */
    LK_FACT_REMAINDER,
    LK_FACT_RATIO, /* divides without rounding */
    LK_FACT_IS_NUMBER,
    LK_FACT_IS_REAL,
    LK_FACT_IS_LIST,
    LK_FACT_AS_LIST, /* (a node's one output, or its several) */
    LK_FACT_LENGTH,
    LK_FACT_RANGE,    /* (start, stop) */
    LK_FACT_ITEM,     /* (list, index): nothing if it is out of range */
    LK_FACT_SLICE,    /* (list, start, stop) */
    LK_FACT_REPLACED, /* (list, index, the items that take its place) */
    LK_FACT_WITHOUT,  /* (list, item): the item may be nothing */
    LK_FACT_CONTAINS, /* (list, item): the item may be nothing */

    /* The rest are facts of the graph, which each emitter finds in its own way. */
    LK_FACT_GIVEN,    /* (argument): false of nothing, and of the graph's None */
    LK_FACT_SIZES,    /* (value): a dynamic size is nothing */
    LK_FACT_TYPE,     /* (value): an lk_onnx_type */
    LK_FACT_CONSTANT, /* (value): the number or the list that it holds */
    LK_FACT_ITEMS,    /* (value): the values that a prim::ListConstruct packs */
    LK_FACT_READERS,  /* (value): the kinds of the nodes that use it */
    LK_FACT_SHAPED,   /* (value, a value of its dtype, sizes): it, its type saying that much */
    LK_FACT_TENSOR,   /* (number or list, lk_onnx_type) */

    LK_FACT_OPSET,
    LK_FACT_SOURCE_INPUTS, /* of the node that is being lowered, if it is this operator */
    LK_FACT_SOURCE_OUTPUT, /* likewise */
    LK_FACT_ONNX_TYPE,     /* (torch's number for a dtype) */
    LK_FACT_PROMOTED,      /* (lk_onnx_type, lk_onnx_type) */
    LK_FACT_DEFAULT_FLOAT,
    LK_FACT_COUNT,
} lk_fact;

typedef enum {
    LK_ONNX_FLOAT = 1,
    LK_ONNX_UINT8 = 2,
    LK_ONNX_INT8 = 3,
    LK_ONNX_INT16 = 5,
    LK_ONNX_INT32 = 6,
    LK_ONNX_INT64 = 7,
    LK_ONNX_BOOL = 9,
    LK_ONNX_FLOAT16 = 10,
    LK_ONNX_DOUBLE = 11,
    LK_ONNX_COMPLEX64 = 14,
    LK_ONNX_COMPLEX128 = 15,
    LK_ONNX_BFLOAT16 = 16,
} lk_onnx_type;

typedef struct lk_procedure lk_procedure;

typedef struct lk_term {
    lk_term_kind kind;
    int64_t number;
    double real;
    const char *text;
    const lk_procedure *procedure;
    const struct lk_term *const *operands;
} lk_term;

typedef struct {
    const char *title;    /* the case that it serves, for the docs */
    const lk_term *guard; /* null in a procedure's last rule */
    const lk_term *body;
} lk_rule;

/* The first rule whose guard holds gives the result. */
struct lk_procedure {
    const char *name;
    const lk_term *const *parameters;
    const lk_rule *rules;
};

typedef struct {
    const char *name; /* as it is registered, such as "aten::split" */
    const lk_term *const *parameters;
    const lk_term *body;
} lk_operator;

/* Mends the default exporter's lowering of some operators. Its names stand for the call's
 * arguments, as torch's schema calls them, and for `op` and `result`; see fixes/notation.h. */
typedef struct {
    const char *name;      /* which users see */
    const char *operators; /* as "mean.dim prims::var". One without a namespace is aten's */
    const char *fault;     /* of stock, for the docs */
    const lk_term *guard;  /* holds only for calls that stock gets wrong */
    const lk_term *body;
} lk_fix;

/* The most parameters and locals that a rule may bind. */
#define LK_MOST_NAMES 24

/* One array of operators for each file of rules. */
extern const lk_operator *const lk_opset13[];

/* Null if there is none of that name. */
const lk_operator *lk_opset13_find(const char *name);

/* One array for each file in fixes/. The first fix whose guard holds serves a call. */
extern const lk_fix *const lk_fixes[];

#endif
