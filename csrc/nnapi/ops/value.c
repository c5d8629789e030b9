/* Lists, sizes and numbers. These emit no operation: they are worked out now, or by the script. */
#include <math.h>
#include <string.h>

#include "nnapi/node.h"

static nn_value bool_value(bool truth) {
    return (nn_value){.kind = NN_IS_BOOL, .size = nn_fixed(truth)};
}

static nn_value construct(const nn_node *node) {
    nn_value list = nn_new_list(node);
    for (size_t index = 0; index < node->count; index++) {
        nn_extend(node, &list, nn_arg(node, index));
    }
    return list;
}

/* Makes a list of one item, repeated. The arguments are the item and the count. */
static nn_value repeat(const nn_node *node) {
    const int64_t count = nn_int_arg(node, 1);
    nn_value list = nn_new_list(node);
    (void)NN_CHECK(node->model, count <= NN_MAX_RANK, "it makes a list of more than 4 items");
    for (int64_t index = 0; index < count && !nn_failed(node->model); index++) {
        nn_extend(node, &list, nn_arg(node, 0));
    }
    return list;
}

/* The longest list that may be built. Each change copies the list, and a list that extends itself
 * doubles. */
enum { LONGEST_JOINED_LIST = 1024 };

/* A new list with the items of the first `count` arguments. */
static nn_value joined(const nn_node *node, size_t count) {
    nn_value list = nn_new_list(node);
    for (size_t index = 0; index < count; index++) {
        const nn_value part = nn_arg(node, index);
        for (size_t item = 0; item < nn_as_length(node, part); item++) {
            nn_extend(node, &list, nn_item(node, part, item));
        }
    }
    (void)NN_CHECK(node->model, list.list.count <= LONGEST_JOINED_LIST,
                   "it makes a list of more than %d items", LONGEST_JOINED_LIST);
    return list;
}

static nn_value copy_list(const nn_node *node) { return joined(node, 1); }

static nn_value append(const nn_node *node) {
    nn_value list = joined(node, 1);
    nn_extend(node, &list, nn_arg(node, 1));
    return nn_change_list(node, nn_arg(node, 0), list);
}

/* Extends a list in place. The node has no outputs. */
static nn_value extend(const nn_node *node) {
    nn_change_list(node, nn_arg(node, 0), joined(node, 2));
    return nn_new_list(node);
}

static nn_value first_arg(const nn_node *node) { return nn_arg(node, 0); }

static nn_value uninitialized(const nn_node *node) {
    (void)node;
    return (nn_value){.kind = NN_IS_OPAQUE};
}

static nn_value get_item(const nn_node *node) {
    const nn_value list = nn_arg(node, 0);
    const size_t count = lk_min(nn_as_length(node, list), INT32_MAX);
    return nn_item(node, list, (size_t)nn_as_axis(node, nn_arg(node, 1), (int)count));
}

static nn_value size(const nn_node *node) {
    const nn_tensor x = nn_described(node, 0);
    if (node->count == 2) {
        return nn_size_value(x.shape[nn_as_axis(node, nn_arg(node, 1), x.rank)]);
    }
    nn_value list = nn_new_list(node);
    for (int axis = 0; axis < x.rank; axis++) {
        nn_extend(node, &list, nn_size_value(x.shape[axis]));
    }
    return list;
}

static nn_value dim(const nn_node *node) {
    return nn_size_value(nn_fixed(nn_described(node, 0).rank));
}

static nn_value is_quantized(const nn_node *node) {
    const nn_tensor x = nn_described(node, 0);
    return bool_value(x.type == NN_QUANT8 || (x.type == NN_INT && x.grid.scale > 0));
}

static nn_value numel(const nn_node *node) {
    const nn_tensor x = nn_described(node, 0);
    return nn_size_value(nn_product(node->model, x.shape, x.rank));
}

static nn_value length(const nn_node *node) {
    const nn_value value = nn_arg(node, 0);
    if (value.kind == NN_IS_TEXT) {
        return nn_size_value(nn_fixed((int64_t)strlen(value.text)));
    }
    return nn_size_value(value.kind == NN_IS_LIST ? nn_fixed((int64_t)value.list.count)
                                                  : nn_described(node, 0).shape[0]);
}

static nn_value number_arg(const nn_node *node) {
    const nn_value value = nn_arg(node, 0);
    (void)NN_CHECK(node->model, value.kind != NN_IS_TENSOR,
                   "it turns a tensor into a number, which NNAPI cannot do while it runs");
    if (!nn_is_number(value)) {
        nn_expect(node, value, NN_IS_INT);
    }
    return value;
}

static nn_value box(const nn_node *node) {
    nn_value value = number_arg(node);
    value.is_boxed = node->op->code;
    value.bits = 64;
    return value;
}

static nn_value truncated(nn_model *model, double number) {
    const bool fits =
        NN_CHECK(model, fabs(number) <= INT32_MAX, "the number %g is beyond int32", number);
    return nn_size_value(nn_fixed(fits ? (int64_t)number : 0));
}

static nn_value to_int(const nn_node *node) {
    const nn_value value = number_arg(node);
    return value.kind == NN_IS_FLOAT ? truncated(node->model, value.real)
                                     : nn_size_value(nn_as_size(node, value));
}

static nn_value to_float(const nn_node *node) {
    return (nn_value){.kind = NN_IS_FLOAT, .real = nn_as_real(node, number_arg(node))};
}

static int float_bits(nn_value value) {
    return value.kind == NN_IS_FLOAT && value.is_boxed ? value.bits : 0;
}

/* The width of the float that PyTorch promotes two numbers to. Python's own floats are doubles, but
 * beside a tensor its dtype decides. */
static uint8_t promoted_bits(nn_model *model, nn_value a, nn_value b) {
    const int widest = float_bits(a) > float_bits(b) ? float_bits(a) : float_bits(b);
    (void)NN_CHECK(model, widest == 0 || widest >= 32,
                   "arithmetic on sizes has no lowering in a float of %d bits", widest);
    return widest == 64 || (!a.is_boxed && !b.is_boxed) ? 64 : 32;
}

static double real_in(const nn_node *node, nn_value value, uint8_t bits) {
    return nn_boxed_real(nn_as_real(node, value), bits).real;
}

enum { BELOW = 1, EQUAL = 2, ABOVE = 4, UNORDERED = 8 };

/* Compares two strings or two numbers, and returns their order. */
static int order_of(const nn_node *node, nn_value left, nn_value right) {
    (void)NN_CHECK(node->model, left.kind != NN_IS_TENSOR && right.kind != NN_IS_TENSOR,
                   "comparing tensors has no NNAPI lowering");
    double a = 0;
    double b = 0;
    if (left.kind == NN_IS_TEXT) {
        const int order = nn_expect(node, right, NN_IS_TEXT) ? strcmp(left.text, right.text) : 0;
        a = order;
    } else {
        const bool has_float = left.kind == NN_IS_FLOAT || right.kind == NN_IS_FLOAT;
        const uint8_t bits = has_float ? promoted_bits(node->model, left, right) : 64;
        a = real_in(node, left, bits);
        b = real_in(node, right, bits);
    }
    const int unequal = a < b ? BELOW : (a > b ? ABOVE : UNORDERED);
    return a == b ? EQUAL : unequal;
}

/* Lists are compared only with == and !=. */
static nn_value compare(const nn_node *node) {
    const nn_value left = nn_arg(node, 0);
    const nn_value right = nn_arg(node, 1);
    const int wanted = node->op->code;
    if (left.kind != NN_IS_LIST || (wanted != EQUAL && wanted != ~EQUAL)) {
        return bool_value(wanted & order_of(node, left, right));
    }
    bool is_equal = left.list.count == nn_as_length(node, right);
    for (size_t index = 0; is_equal && index < left.list.count; index++) {
        is_equal = order_of(node, nn_item(node, left, index), nn_item(node, right, index)) == EQUAL;
    }
    return bool_value(is_equal == (wanted == EQUAL));
}

static nn_value contains(const nn_node *node) {
    const nn_value whole = nn_arg(node, 0);
    const nn_value wanted = nn_arg(node, 1);
    bool is_found = false;
    for (size_t index = 0; !is_found && index < nn_as_length(node, whole); index++) {
        is_found = order_of(node, nn_item(node, whole, index), wanted) == EQUAL;
    }
    return bool_value(is_found);
}

/* str.find, with the arguments (text, part, start, end). TorchScript also works out `part in text`
 * with it. */
static nn_value find(const nn_node *node) {
    const nn_value text = nn_arg(node, 0);
    const nn_value part = nn_arg(node, 1);
    const int64_t start = nn_int_arg(node, 2);
    const int64_t end = nn_int_arg(node, 3);
    const bool can_search =
        nn_expect(node, text, NN_IS_TEXT) && nn_expect(node, part, NN_IS_TEXT) &&
        NN_CHECK(node->model, start == 0 && (end == -1 || end >= (int64_t)strlen(text.text)),
                 "a search in part of a string has no NNAPI lowering");
    const char *found = can_search ? strstr(text.text, part.text) : NULL;
    return nn_size_value(nn_fixed(found ? found - text.text : -1));
}

static nn_value negate(const nn_node *node) { return bool_value(nn_int_arg(node, 0) == 0); }

static nn_value is_none(const nn_node *node) {
    nn_expect(node, nn_arg(node, nn_arg(node, 0).kind == NN_IS_LOST ? 0 : 1), NN_IS_NONE);
    return bool_value(nn_is_none(node, 0) == node->op->code);
}

static nn_size whole_power(nn_model *model, nn_size base, nn_size exponent) {
    (void)NN_CHECK(model, nn_is_fixed(exponent) && exponent.offset >= 0 && exponent.offset < 64,
                   "the exponent of an integer must be a fixed number from 0 to 63");
    nn_size power = nn_fixed(1);
    for (int64_t step = 0; step < exponent.offset && !nn_failed(model); step++) {
        power = nn_multiply(model, power, base);
    }
    return power;
}

static nn_size fold_sizes(nn_model *model, int code, nn_size a, nn_size b) {
    switch (code) {
    case NN_ADD:
        return nn_add(model, a, b);
    case NN_SUB:
        return nn_subtract(model, a, b);
    case NN_MUL:
        return nn_multiply(model, a, b);
    case NN_FLOOR_DIV:
        return nn_floor_divide(model, a, b);
    case NN_REMAINDER:
        return nn_subtract(model, a, nn_multiply(model, nn_floor_divide(model, a, b), b));
    case NN_POWER:
        return whole_power(model, a, b);
    case NN_MINIMUM:
        return nn_least(model, a, b);
    case NN_MAXIMUM:
        return nn_greatest(model, a, b);
    case NN_NEG:
        return nn_subtract(model, nn_fixed(0), a);
    default:
        return a;
    }
}

/* Python's remainder, which has the sign of the divisor, unlike C's. */
static double floored_remainder(double a, double b) {
    const double rest = fmod(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

static double fold_reals(nn_model *model, int code, double a, double b) {
    switch (code) {
    case NN_ADD:
        return a + b;
    case NN_SUB:
        return a - b;
    case NN_MUL:
        return a * b;
    case NN_DIV:
        return a / b;
    case NN_REMAINDER:
        return floored_remainder(a, b);
    case NN_POWER:
        return pow(a, b);
    case NN_MINIMUM:
        return b < a ? b : a;
    case NN_MAXIMUM:
        return b > a ? b : a;
    case NN_NEG:
        return -a;
    case NN_FLOOR:
        return floor(a);
    case NN_SQRT:
        return sqrt(a);
    default:
        NN_REFUSE(model, "only integers can be divided with rounding");
        return 0;
    }
}

nn_value nn_fold(const nn_node *node) {
    if (node->op->code == NN_ADD && nn_arg(node, 0).kind == NN_IS_LIST) {
        return joined(node, 2);
    }
    const bool is_reversed = node->op->code == NN_REVERSED_SUB;
    int code = is_reversed ? NN_SUB : node->op->code;
    const nn_value a = nn_arg(node, is_reversed);
    const nn_value b = node->count > 1 ? nn_arg(node, !is_reversed) : a;
    if (code == NN_DIV && nn_text_arg_is(node, 2, "floor")) {
        code = NN_FLOOR_DIV;
    } else if (code == NN_DIV && nn_text_arg_is(node, 2, "trunc")) {
        nn_require_at_least(node->model, nn_as_size(node, a), 0, "a negative size is divided");
        nn_require_at_least(node->model, nn_as_size(node, b), 1, "a size has a divisor below 1");
        code = NN_FLOOR_DIV;
    } else {
        (void)NN_CHECK(node->model, nn_is_none(node, 2) || nn_real_arg(node, 2) == 1,
                       "alpha has no lowering in arithmetic on sizes");
    }
    nn_value result = {.kind = NN_IS_INT, .is_boxed = a.is_boxed || b.is_boxed};
    /* In TorchScript, a power of two plain integers is a float. */
    const bool gives_float =
        code == NN_DIV || code == NN_SQRT || (code == NN_POWER && !result.is_boxed);
    if (a.kind != NN_IS_FLOAT && b.kind != NN_IS_FLOAT && !gives_float) {
        const nn_size first = nn_as_size(node, a);
        result.size = fold_sizes(node->model, code, first, nn_as_size(node, b));
        return result;
    }
    const uint8_t bits = promoted_bits(node->model, a, b);
    const double first = real_in(node, a, bits);
    /* PyTorch does not round an exponent that is a plain number to the base's dtype. */
    const bool keeps_second = code == NN_POWER && !b.is_boxed;
    const double real =
        fold_reals(node->model, code, first, real_in(node, b, keeps_second ? 64 : bits));
    if (result.is_boxed) {
        return nn_boxed_real(real, bits);
    }
    /* Unlike a tensor's floor, math.floor gives an integer. */
    return code == NN_FLOOR ? truncated(node->model, real)
                            : (nn_value){.kind = NN_IS_FLOAT, .real = real};
}

static nn_tensor refuse_tensors(const nn_node *node) {
    const nn_tensor x = nn_as_tensor(node, nn_arg(node, 0), false);
    NN_REFUSE(node->model, "this operator has an NNAPI lowering for sizes, but not for tensors");
    return x;
}

const nn_operator nn_value_operators[] = {
    {"prim::ListConstruct", 0, SIZE_MAX, .evaluate = construct},
    {"prim::TupleConstruct", 0, SIZE_MAX, .evaluate = construct},
    {"prim::Yield", 0, SIZE_MAX, .evaluate = construct, .flags = NN_SPREAD},
    {"prim::Repeat", 2, 2, .evaluate = repeat},
    {"aten::list", 1, 1, .evaluate = copy_list},
    {"aten::append", 2, 2, .evaluate = append},
    {"aten::extend", 2, 2, .evaluate = extend, .flags = NN_SPREAD},
    {"aten::__contains__", 2, 2, .evaluate = contains},
    {"aten::find", 4, 4, .evaluate = find},
    {"prim::is_quantized", 1, 1, .evaluate = is_quantized},
    {"prim::ListUnpack", 1, 1, .evaluate = first_arg, .flags = NN_SPREAD},
    {"prim::TupleUnpack", 1, 1, .evaluate = first_arg, .flags = NN_SPREAD},
    {"prim::unchecked_cast", 1, 1, .evaluate = first_arg},
    {"prim::Uninitialized", 0, 0, .evaluate = uninitialized},
    {"prim::TupleIndex", 2, 2, .evaluate = get_item},
    {"aten::__getitem__", 2, 2, .evaluate = get_item},
    {"aten::size", 1, 2, .evaluate = size},
    {"aten::dim", 1, 1, .evaluate = dim},
    {"aten::numel", 1, 1, .evaluate = numel},
    {"aten::len", 1, 1, .evaluate = length},
    {"prim::NumToTensor", 1, 1, .evaluate = box, .code = true},
    {"aten::ScalarImplicit", 1, 1, .evaluate = box, .code = false},
    {"aten::Int", 1, 1, .evaluate = to_int},
    {"aten::IntImplicit", 1, 1, .evaluate = to_int},
    {"aten::FloatImplicit", 1, 1, .evaluate = to_float},
    {"aten::Float", 1, 1, .evaluate = to_float},
    {"aten::floordiv", 2, 2, .evaluate = nn_fold, .code = NN_FLOOR_DIV},
    {"aten::remainder", 2, 2, refuse_tensors, nn_fold, NN_REMAINDER, .flags = NN_IN_PLACE},
    {"aten::pow", 2, 2, refuse_tensors, nn_fold, NN_POWER, .flags = NN_IN_PLACE},
    {"prim::min", 2, 2, .evaluate = nn_fold, .code = NN_MINIMUM},
    {"prim::max", 2, 2, .evaluate = nn_fold, .code = NN_MAXIMUM},
    {"aten::eq", 2, 2, .evaluate = compare, .code = EQUAL},
    {"aten::ne", 2, 2, .evaluate = compare, .code = ~EQUAL},
    {"aten::lt", 2, 2, .evaluate = compare, .code = BELOW},
    {"aten::le", 2, 2, .evaluate = compare, .code = BELOW | EQUAL},
    {"aten::gt", 2, 2, .evaluate = compare, .code = ABOVE},
    {"aten::ge", 2, 2, .evaluate = compare, .code = ABOVE | EQUAL},
    {"aten::__not__", 1, 1, .evaluate = negate},
    {"aten::__is__", 2, 2, .evaluate = is_none, .code = true},
    {"aten::__isnot__", 2, 2, .evaluate = is_none, .code = false},
    {0},
};
