/* The interpreter of the rules in opset/. */
#include "python/opset/lowering.h"

#include <stdarg.h>
#include <string.h>

/* The names that one operator or procedure has bound. It owns their values. */
typedef struct {
    const lk_lowering *lowering;
    PyObject *arguments; /* of a fix, by name. One that the call lacks is nothing */
    size_t count;
    const lk_term *names[LK_MOST_NAMES];
    PyObject *values[LK_MOST_NAMES];
} frame;

static PyObject *evaluate(frame *scope, const lk_term *term);

PyObject *lk_refuse(const lk_lowering *lowering, PyObject *value, const char *format, ...) {
    va_list details;
    va_start(details, format);
    PyObject *cause = PyUnicode_FromFormatV(format, details);
    va_end(details);
    PyObject *error = cause ? lowering->emitter->refusal(lowering, cause, value) : NULL;
    if (error) {
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    }
    Py_XDECREF(cause);
    Py_XDECREF(error);
    return NULL;
}

static size_t slot_of(const frame *scope, const lk_term *name) {
    size_t slot = 0;
    while (slot < scope->count && scope->names[slot] != name) {
        slot++;
    }
    return slot;
}

/* Takes the value, which may be null. */
static bool bind_name(frame *scope, const lk_term *name, PyObject *value) {
    const size_t slot = slot_of(scope, name);
    if (value && slot == LK_MOST_NAMES) {
        PyErr_Format(PyExc_SystemError, "a rule has no room for `%s`", name->text);
        Py_CLEAR(value);
    }
    if (!value) {
        return false;
    }
    if (slot < scope->count) {
        Py_DECREF(scope->values[slot]);
    } else {
        scope->names[scope->count++] = name;
    }
    scope->values[slot] = value;
    return true;
}

static void release(frame *scope) {
    while (scope->count) {
        Py_DECREF(scope->values[--scope->count]);
    }
}

static PyObject *look_up(frame *scope, const lk_term *name) {
    const size_t slot = slot_of(scope, name);
    if (slot == scope->count && scope->arguments) {
        return PyObject_CallMethod(scope->arguments, "get", "s", name->text);
    }
    return slot < scope->count ? Py_NewRef(scope->values[slot])
                               : PyErr_Format(PyExc_SystemError, "`%s` is unbound", name->text);
}

static PyObject *list_of(frame *scope, const lk_term *const *terms) {
    PyObject *list = PyList_New(0);
    for (; list && *terms; terms++) {
        if (!lk_append(list, evaluate(scope, *terms))) {
            Py_CLEAR(list);
        }
    }
    return list;
}

static PyObject *work_out(frame *scope, const lk_term *term) {
    PyObject *operands[LK_MOST_FACT_OPERANDS] = {NULL};
    const size_t count = lk_facts[term->number].operands;
    bool ok = true;
    for (size_t at = 0; ok && at < count; at++) {
        operands[at] = evaluate(scope, term->operands[at]);
        ok = operands[at] != NULL;
    }
    PyObject *result = ok ? lk_fact_of(scope->lowering, (lk_fact)term->number, operands) : NULL;
    for (size_t at = 0; at < LK_MOST_FACT_OPERANDS; at++) {
        Py_XDECREF(operands[at]);
    }
    return result;
}

/* ALL, ANY and STEPS give the last operand that they evaluate. */
static PyObject *in_turn(frame *scope, const lk_term *term) {
    for (const lk_term *const *operand = term->operands;; operand++) {
        PyObject *result = evaluate(scope, *operand);
        if (!result || !operand[1]) {
            return result;
        }
        const int truth = term->kind == LK_TERM_STEPS ? 0 : PyObject_IsTrue(result);
        if (term->kind != LK_TERM_STEPS && truth == (term->kind == LK_TERM_ANY)) {
            return result;
        }
        Py_DECREF(result);
        if (truth < 0) {
            return NULL;
        }
    }
}

static PyObject *for_each(frame *scope, const lk_term *term) {
    PyObject *source = evaluate(scope, term->operands[1]);
    PyObject *items = source ? PySequence_Tuple(source) : NULL;
    PyObject *results = items ? PyList_New(0) : NULL;
    for (Py_ssize_t at = 0; results && at < PyTuple_Size(items); at++) {
        if (!bind_name(scope, term->operands[0], Py_NewRef(PyTuple_GetItem(items, at))) ||
            !lk_append(results, evaluate(scope, term->operands[2]))) {
            Py_CLEAR(results);
        }
    }
    Py_XDECREF(source);
    Py_XDECREF(items);
    return results;
}

/* A node's parts, as its operands add to them. */
typedef struct {
    PyObject *inputs;
    PyObject *attributes;
    Py_ssize_t outputs;
} node_parts;

static bool add_part(frame *scope, const lk_term *operand, node_parts *parts) {
    const bool is_attribute = operand->kind == LK_TERM_ATTRIBUTE;
    PyObject *value = evaluate(scope, is_attribute ? operand->operands[0] : operand);
    bool ok = value != NULL;
    if (ok && is_attribute && strcmp(operand->text, "outputs") == 0) {
        parts->outputs = PyLong_AsSsize_t(value);
        ok = !PyErr_Occurred();
    } else if (ok && is_attribute) {
        ok = PyDict_SetItemString(parts->attributes, operand->text, value) == 0;
    } else if (ok && operand->kind == LK_TERM_EACH) {
        ok = PyList_SetSlice(parts->inputs, PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, value) == 0;
    } else if (ok) {
        ok = PyList_Append(parts->inputs, value) == 0;
    }
    Py_XDECREF(value);
    return ok;
}

static PyObject *emit(frame *scope, const lk_term *term) {
    node_parts parts = {.inputs = PyList_New(0), .outputs = 1};
    parts.attributes = parts.inputs ? PyDict_New() : NULL;
    PyObject *name = parts.attributes ? evaluate(scope, term->operands[0]) : NULL;
    bool ok = name != NULL;
    for (const lk_term *const *operand = term->operands + 1; ok && *operand; operand++) {
        ok = add_part(scope, *operand, &parts);
    }
    PyObject *inputs = ok ? PyList_AsTuple(parts.inputs) : NULL;
    const lk_lowering *lowering = scope->lowering;
    PyObject *result = inputs ? lowering->emitter->add_node(lowering, name, inputs, parts.outputs,
                                                            parts.attributes)
                              : NULL;
    Py_XDECREF(name);
    Py_XDECREF(inputs);
    Py_XDECREF(parts.inputs);
    Py_XDECREF(parts.attributes);
    return result;
}

static PyObject *call_helper(frame *scope, const lk_term *term) {
    const lk_lowering *lowering = scope->lowering;
    PyObject *list = list_of(scope, term->operands);
    PyObject *named = list ? PyList_GetItem(list, 0) : NULL;
    PyObject *helper = named && PyUnicode_Check(named) ? lowering->emitter->helper(lowering, named)
                                                       : Py_XNewRef(named);
    /* The graph takes the place of the helper's name. */
    const bool ok = helper && PyList_SetItem(list, 0, Py_NewRef(lowering->context)) == 0;
    PyObject *arguments = ok ? PyList_AsTuple(list) : NULL;
    PyObject *result = arguments ? PyObject_CallObject(helper, arguments) : NULL;
    Py_XDECREF(list);
    Py_XDECREF(helper);
    Py_XDECREF(arguments);
    return result;
}

/* -1 with an exception set. */
static int holds(frame *scope, const lk_term *guard) {
    PyObject *answer = guard ? evaluate(scope, guard) : Py_NewRef(Py_True);
    const int truth = answer ? PyObject_IsTrue(answer) : -1;
    Py_XDECREF(answer);
    return truth;
}

static PyObject *run_first_match(frame *scope, const lk_procedure *procedure) {
    PyObject *fired = scope->lowering->fired;
    for (const lk_rule *rule = procedure->rules; rule->body; rule++) {
        const int matches = holds(scope, rule->guard);
        if (matches != 0) {
            const bool ok = matches > 0 &&
                            (fired == Py_None ||
                             lk_append(fired, Py_BuildValue("ss", procedure->name, rule->title)));
            return ok ? evaluate(scope, rule->body) : NULL;
        }
    }
    return PyErr_Format(PyExc_SystemError, "no rule of `%s` matches", procedure->name);
}

static PyObject *use(frame *scope, const lk_term *term) {
    /* Some procedures use themselves once, but a made-up graph could keep them at it. */
    if (Py_EnterRecursiveCall(" while lowering an operator")) {
        return NULL;
    }
    frame inner = {.lowering = scope->lowering};
    bool ok = true;
    for (size_t at = 0; ok && term->operands[at]; at++) {
        ok =
            bind_name(&inner, term->procedure->parameters[at], evaluate(scope, term->operands[at]));
    }
    PyObject *result = ok ? run_first_match(&inner, term->procedure) : NULL;
    release(&inner);
    Py_LeaveRecursiveCall();
    return result;
}

static PyObject *refuse(frame *scope, const lk_term *term) {
    PyObject *value = evaluate(scope, term->operands[0]);
    if (value) {
        lk_refuse(scope->lowering, value, "%s", term->text);
        Py_DECREF(value);
    }
    return NULL;
}

static PyObject *evaluate(frame *scope, const lk_term *term) {
    switch (term->kind) {
    case LK_TERM_NAME:
        return look_up(scope, term);
    case LK_TERM_NOTHING:
        return Py_NewRef(Py_None);
    case LK_TERM_INTEGER:
        return PyLong_FromLongLong(term->number);
    case LK_TERM_REAL:
        return PyFloat_FromDouble(term->real);
    case LK_TERM_TEXT:
        return PyUnicode_FromString(term->text);
    case LK_TERM_LIST:
        return list_of(scope, term->operands);
    case LK_TERM_FACT:
        return work_out(scope, term);
    case LK_TERM_ALL:
    case LK_TERM_ANY:
    case LK_TERM_STEPS:
        return in_turn(scope, term);
    case LK_TERM_LET:
        return bind_name(scope, term->operands[0], evaluate(scope, term->operands[1]))
                   ? Py_NewRef(Py_None)
                   : NULL;
    case LK_TERM_EACH:
        return for_each(scope, term);
    case LK_TERM_EMIT:
        return emit(scope, term);
    case LK_TERM_USE:
        return use(scope, term);
    case LK_TERM_CALL:
        return call_helper(scope, term);
    case LK_TERM_REFUSE:
        return refuse(scope, term);
    default:
        return PyErr_Format(PyExc_SystemError, "a term of kind %d has no value", (int)term->kind);
    }
}

/* The integer that an argument holds, or None. */
static PyObject *decode(const lk_lowering *lowering, const lk_term *name, PyObject *argument) {
    if (!lk_is_a(argument, lowering->host->value)) {
        return argument == Py_None ? Py_NewRef(Py_None) : PyNumber_Long(argument);
    }
    PyObject *held = lk_fact_of(lowering, LK_FACT_CONSTANT, &argument);
    PyObject *result = NULL;
    if (held == Py_None) {
        PyObject *given = lk_fact_of(lowering, LK_FACT_GIVEN, &argument);
        if (given == Py_True) {
            lk_refuse(lowering, argument, "its `%s` must be a constant", name->text);
        }
        result = given == Py_False ? Py_NewRef(Py_None) : NULL;
        Py_XDECREF(given);
    } else if (held) {
        const bool is_wrapped = PyList_Check(held) && PyList_Size(held) == 1;
        PyObject *number = Py_NewRef(is_wrapped ? PyList_GetItem(held, 0) : held);
        result = PyNumber_Long(number);
        Py_DECREF(number);
    }
    Py_XDECREF(held);
    return result;
}

PyObject *lk_lower(const lk_lowering *lowering, PyObject *arguments) {
    const lk_term *const *parameters = lowering->lowered->parameters;
    Py_ssize_t count = 0;
    while (parameters[count]) {
        count++;
    }
    if (PyTuple_Size(arguments) != count) {
        return PyErr_Format(PyExc_TypeError, "%s takes %zd arguments, not %zd",
                            lowering->lowered->name, count, PyTuple_Size(arguments));
    }
    frame scope = {.lowering = lowering};
    bool ok = true;
    for (Py_ssize_t at = 0; ok && at < count; at++) {
        PyObject *argument = PyTuple_GetItem(arguments, at);
        const bool is_decoded = parameters[at]->kind == LK_TERM_DECODED;
        const lk_term *name = is_decoded ? parameters[at]->operands[0] : parameters[at];
        ok = bind_name(&scope, name,
                       is_decoded ? decode(lowering, name, argument) : Py_NewRef(argument));
    }
    PyObject *result = ok ? evaluate(&scope, lowering->lowered->body) : NULL;
    release(&scope);
    return result;
}

PyObject *lk_evaluate_for(const lk_lowering *lowering, const lk_term *term, PyObject *arguments) {
    frame scope = {.lowering = lowering, .arguments = arguments};
    PyObject *result = evaluate(&scope, term);
    release(&scope);
    return result;
}
