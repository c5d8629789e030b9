#include "nnapi/sizes.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* The largest integer that we compute with. It is far above any size, and no sum of two
 * overflows. */
#define LARGEST 0x1p61

enum { LONGEST_LINE = 512 };

nn_term nn_term_of(nn_size size) {
    nn_term term;
    if (nn_is_fixed(size)) {
        (void)snprintf(term.text, sizeof term.text, "%" PRId64, size.offset);
    } else if (size.offset == 0) {
        (void)snprintf(term.text, sizeof term.text, "s%" PRId32, size.variable);
    } else {
        (void)snprintf(term.text, sizeof term.text, "(s%" PRId32 " %c %" PRId64 ")", size.variable,
                       size.offset < 0 ? '-' : '+', size.offset < 0 ? -size.offset : size.offset);
    }
    return term;
}

/* Writes a number for the script. The decimal point is put in by hand, since printf's depends on
 * the locale. */
static nn_term float_term(double positive) {
    char printed[40];
    (void)snprintf(printed, sizeof printed, "%.16e", positive);
    const char *exponent = strchr(printed, 'e');
    nn_term term;
    (void)snprintf(term.text, sizeof term.text, "%c.%.22s", printed[0], exponent - 16);
    return term;
}

/* The number that `key` was first given, or NN_ABSENT after giving it this one. */
static int32_t remember(nn_model *model, const char *key, size_t size, int32_t number) {
    const int32_t known = nn_map_find(&model->statements, key, size);
    if (known == NN_ABSENT && !nn_failed(model)) {
        nn_map_add(&model->statements, key, size, number, &model->status);
    }
    return known;
}

void nn_statement(nn_model *model, const char *format, ...) {
    char line[LONGEST_LINE];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    nn_append(model, &model->script, line, strlen(line));
    nn_append(model, &model->script, "\n", 1);
}

/* A variable that holds the expression. Equal expressions get the same one. */
static nn_size compute(nn_model *model, const char *format, ...) LK_PRINTF(2, 3);
static nn_size compute(nn_model *model, const char *format, ...) {
    char expression[LONGEST_LINE];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(expression, sizeof expression, format, arguments);
    va_end(arguments);
    int32_t variable = remember(model, expression, strlen(expression), model->variable_count + 1);
    if (variable == NN_ABSENT) {
        variable = ++model->variable_count;
        nn_statement(model, "s%" PRId32 " = %s", variable, expression);
    }
    return (nn_size){.variable = variable};
}

static void assert_at_load(nn_model *model, const char *cause, const char *format, ...)
    LK_PRINTF(3, 4);
static void assert_at_load(nn_model *model, const char *cause, const char *format, ...) {
    char condition[LONGEST_LINE / 2];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(condition, sizeof condition, format, arguments);
    va_end(arguments);
    if (remember(model, condition, strlen(condition), 0) == NN_ABSENT) {
        nn_statement(model, "assert %s, \"%s: %s\"", condition, model->subject, cause);
    }
}

static bool in_range(nn_model *model, double number) {
    return NN_CHECK(model, fabs(number) < LARGEST, "a size of %g is beyond int32", number);
}

static bool both_in_range(nn_model *model, nn_size a, nn_size b) {
    return in_range(model, (double)a.offset) && in_range(model, (double)b.offset);
}

nn_size nn_input_size(nn_model *model, size_t input, int axis) {
    return compute(model, "args[%zu].shape[%d]", input, axis);
}

nn_size nn_plus(nn_model *model, nn_size a, int64_t b) { return nn_add(model, a, nn_fixed(b)); }

nn_size nn_add(nn_model *model, nn_size a, nn_size b) {
    if (!both_in_range(model, a, b)) {
        return nn_fixed(1);
    }
    nn_size sum = nn_is_fixed(a) ? b : a;
    if (!nn_is_fixed(a) && !nn_is_fixed(b)) {
        sum = compute(model, "s%" PRId32 " + s%" PRId32, a.variable, b.variable);
    }
    sum.offset = a.offset + b.offset;
    return sum;
}

nn_size nn_subtract(nn_model *model, nn_size a, nn_size b) {
    if (!both_in_range(model, a, b)) {
        return nn_fixed(1);
    }
    if (a.variable == b.variable) {
        return nn_fixed(a.offset - b.offset);
    }
    return nn_is_fixed(b) ? nn_plus(model, a, -b.offset)
                          : compute(model, "%s - %s", nn_term_of(a).text, nn_term_of(b).text);
}

nn_size nn_multiply(nn_model *model, nn_size a, nn_size b) {
    if (nn_is_fixed(a) && nn_is_fixed(b)) {
        const bool fits = in_range(model, (double)a.offset * (double)b.offset);
        return nn_fixed(fits ? a.offset * b.offset : 1);
    }
    if (nn_is(a, 1) || nn_is(b, 1)) {
        return nn_is(a, 1) ? b : a;
    }
    return compute(model, "%s * %s", nn_term_of(a).text, nn_term_of(b).text);
}

nn_size nn_floor_divide(nn_model *model, nn_size a, nn_size b) {
    if (!both_in_range(model, a, b) || !NN_CHECK(model, !nn_is(b, 0), "a size is divided by 0")) {
        return nn_fixed(1);
    }
    if (nn_is_fixed(a) && nn_is_fixed(b)) {
        const bool rounded_up = a.offset % b.offset != 0 && (a.offset < 0) != (b.offset < 0);
        return nn_fixed((a.offset / b.offset) - rounded_up);
    }
    return nn_is(b, 1) ? a : compute(model, "%s // %s", nn_term_of(a).text, nn_term_of(b).text);
}

nn_size nn_least(nn_model *model, nn_size a, nn_size b) {
    if (a.variable == b.variable) {
        return a.offset < b.offset ? a : b;
    }
    return compute(model, "min(%s, %s)", nn_term_of(a).text, nn_term_of(b).text);
}

nn_size nn_greatest(nn_model *model, nn_size a, nn_size b) {
    if (a.variable == b.variable) {
        return a.offset > b.offset ? a : b;
    }
    return compute(model, "max(%s, %s)", nn_term_of(a).text, nn_term_of(b).text);
}

nn_size nn_product(nn_model *model, const nn_size *sizes, int count) {
    nn_size product = nn_fixed(1);
    for (int index = 0; index < count; index++) {
        product = nn_multiply(model, product, sizes[index]);
    }
    return product;
}

nn_size nn_scaled(nn_model *model, nn_size size, double factor) {
    if (!NN_CHECK(model, factor > 0 && factor <= INT32_MAX,
                  "a scale factor of %g is not positive, or is beyond int32", factor)) {
        return nn_fixed(1);
    }
    if (factor == floor(factor)) {
        return nn_multiply(model, size, nn_fixed((int64_t)factor));
    }
    if (nn_is_fixed(size)) {
        const double scaled = (double)size.offset * factor;
        return nn_fixed(in_range(model, scaled) ? (int64_t)scaled : 1);
    }
    return compute(model, "int(%s * %s)", nn_term_of(size).text, float_term(factor).text);
}

nn_size nn_broadcast(nn_model *model, nn_size a, nn_size b) {
    if (nn_same(a, b) || nn_is(a, 1) || nn_is(b, 1)) {
        return nn_is(a, 1) ? b : a;
    }
    const nn_term first = nn_term_of(a);
    const nn_term second = nn_term_of(b);
    (void)NN_CHECK(model, !nn_is_fixed(a) || !nn_is_fixed(b), "cannot broadcast sizes %s and %s",
                   first.text, second.text);
    assert_at_load(model, "cannot broadcast the sizes", "%s == %s or min(%s, %s) == 1", first.text,
                   second.text, first.text, second.text);
    if (nn_is_fixed(a) || nn_is_fixed(b)) {
        return nn_is_fixed(a) ? a : b;
    }
    return nn_greatest(model, a, b);
}

void nn_require_equal(nn_model *model, nn_size a, nn_size b, const char *cause) {
    if (a.variable != b.variable) {
        assert_at_load(model, cause, "%s == %s", nn_term_of(a).text, nn_term_of(b).text);
    } else {
        (void)NN_CHECK(model, a.offset == b.offset, "%s (%s against %s)", cause, nn_term_of(a).text,
                       nn_term_of(b).text);
    }
}

void nn_require_at_least(nn_model *model, nn_size size, int64_t least, const char *cause) {
    if (nn_is_fixed(size)) {
        (void)NN_CHECK(model, size.offset >= least, "%s", cause);
    } else {
        assert_at_load(model, cause, "%s >= %" PRId64, nn_term_of(size).text, least);
    }
}

void nn_require_whole_multiple(nn_model *model, nn_size size, double factor, const char *cause) {
    const nn_size whole = nn_scaled(model, size, factor);
    if (!nn_failed(model) && factor != floor(factor)) {
        assert_at_load(model, cause, "%s * %s == %s", nn_term_of(size).text,
                       float_term(factor).text, nn_term_of(whole).text);
    }
}
