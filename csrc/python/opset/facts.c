/* The facts that rules are guarded by and compute with. opset/rule.h says what each one means. */
#include "python/opset/lowering.h"

#define FACT(name) static PyObject *name(const lk_lowering *lowering, PyObject *const *operands)
/* For those that need nothing from torch. */
#define PLAIN_FACT(name, result)                                                                   \
    FACT(name) {                                                                                   \
        (void)lowering;                                                                            \
        return result;                                                                             \
    }

/* Turns the answer of a C predicate, which is -1 after an error, into a bool. */
static PyObject *verdict(int answer) { return answer < 0 ? NULL : PyBool_FromLong(answer); }

static PyObject *counted(Py_ssize_t count) { return count < 0 ? NULL : PyLong_FromSsize_t(count); }

static bool is_sequence(PyObject *object) { return PyList_Check(object) || PyTuple_Check(object); }

/* Takes the reference, and gives None for an error of that type. */
static PyObject *unless(PyObject *result, PyObject *error) {
    if (!result && PyErr_ExceptionMatches(error)) {
        PyErr_Clear();
        return Py_NewRef(Py_None);
    }
    return result;
}

/* Not PySequence_List, which in Python 3.11 leaks a list or a tuple if memory runs out. */
static PyObject *new_list(PyObject *sequence) {
    PyObject *list = PyList_New(0);
    if (list && PyList_SetSlice(list, 0, 0, sequence) < 0) {
        Py_CLEAR(list);
    }
    return list;
}

static bool read_index(PyObject *number, Py_ssize_t *index) {
    *index = PyNumber_AsSsize_t(number, PyExc_OverflowError);
    return *index != -1 || !PyErr_Occurred();
}

PLAIN_FACT(known, PyBool_FromLong(operands[0] != Py_None))
PLAIN_FACT(negation, verdict(PyObject_Not(operands[0])))
PLAIN_FACT(equal, verdict(PyObject_RichCompareBool(operands[0], operands[1], Py_EQ)))
PLAIN_FACT(less, PyObject_RichCompare(operands[0], operands[1], Py_LT))
PLAIN_FACT(add, PyNumber_Add(operands[0], operands[1]))
PLAIN_FACT(subtract, PyNumber_Subtract(operands[0], operands[1]))
PLAIN_FACT(multiply, PyNumber_Multiply(operands[0], operands[1]))
PLAIN_FACT(divide, PyNumber_FloorDivide(operands[0], operands[1]))
PLAIN_FACT(modulo, PyNumber_Remainder(operands[0], operands[1]))
PLAIN_FACT(ratio, PyNumber_TrueDivide(operands[0], operands[1]))
PLAIN_FACT(is_number, PyBool_FromLong(PyLong_Check(operands[0]) || PyFloat_Check(operands[0])))
PLAIN_FACT(is_real, PyBool_FromLong(PyFloat_Check(operands[0])))
PLAIN_FACT(is_list, PyBool_FromLong(is_sequence(operands[0])))
PLAIN_FACT(as_list,
           is_sequence(operands[0]) ? new_list(operands[0]) : Py_BuildValue("[O]", operands[0]))
PLAIN_FACT(length, counted(PySequence_Size(operands[0])))
PLAIN_FACT(item, unless(PyObject_GetItem(operands[0], operands[1]), PyExc_IndexError))
PLAIN_FACT(contains, verdict(PySequence_Contains(operands[0], operands[1])))

FACT(range) {
    (void)lowering;
    PyObject *numbers =
        PyObject_CallFunctionObjArgs((PyObject *)&PyRange_Type, operands[0], operands[1], NULL);
    PyObject *list = numbers ? PySequence_List(numbers) : NULL;
    Py_XDECREF(numbers);
    return list;
}

FACT(slice) {
    (void)lowering;
    Py_ssize_t start;
    Py_ssize_t stop;
    const bool ok = read_index(operands[1], &start) && read_index(operands[2], &stop);
    return ok ? PySequence_GetSlice(operands[0], start, stop) : NULL;
}

FACT(replaced) {
    (void)lowering;
    Py_ssize_t index;
    PyObject *list = read_index(operands[1], &index) ? new_list(operands[0]) : NULL;
    if (!list) {
        return NULL;
    }
    index += index < 0 ? PyList_Size(list) : 0;
    if (index < 0 || index >= PyList_Size(list)) {
        Py_DECREF(list);
        return Py_NewRef(Py_None);
    }
    if (PyList_SetSlice(list, index, index + 1, operands[2]) < 0) {
        Py_CLEAR(list);
    }
    return list;
}

FACT(without) {
    (void)lowering;
    PyObject *all = PySequence_Tuple(operands[0]);
    PyObject *kept = all ? PyList_New(0) : NULL;
    for (Py_ssize_t at = 0; kept && at < PyTuple_Size(all); at++) {
        const int same = PyObject_RichCompareBool(PyTuple_GetItem(all, at), operands[1], Py_EQ);
        if (same < 0 || (!same && PyList_Append(kept, PyTuple_GetItem(all, at)) < 0)) {
            Py_CLEAR(kept);
        }
    }
    Py_XDECREF(all);
    return kept;
}

/* ---- A TorchScript graph */

static bool is_something(PyObject *object) { return object && object != Py_None; }

/* Takes the node, and gives it back if it is of that kind. Otherwise None. */
static PyObject *of_kind(PyObject *node, const char *kind) {
    if (!is_something(node)) {
        return node;
    }
    PyObject *answer = lk_call(node, "kind", NULL, NULL);
    const bool matches =
        answer && PyUnicode_Check(answer) && PyUnicode_CompareWithASCIIString(answer, kind) == 0;
    PyObject *result = answer ? Py_NewRef(matches ? node : Py_None) : NULL;
    Py_XDECREF(answer);
    Py_DECREF(node);
    return result;
}

/* lk_then that passes None on as well. */
static PyObject *then(PyObject *owner, const char *method) {
    return is_something(owner) ? lk_then(owner, method) : owner;
}

static PyObject *value_or_none(const lk_lowering *lowering, PyObject *object) {
    return Py_NewRef(lk_is_a(object, lowering->host->value) ? object : Py_None);
}

static PyObject *maker(const lk_lowering *lowering, PyObject *value, const char *kind) {
    return of_kind(then(value_or_none(lowering, value), "node"), kind);
}

static PyObject *tensor_type(const lk_lowering *lowering, PyObject *value) {
    PyObject *type = then(value_or_none(lowering, value), "type");
    if (type && !lk_is_a(type, lowering->host->tensor_type)) {
        Py_DECREF(type);
        return Py_NewRef(Py_None);
    }
    return type;
}

/* Takes the key, which is a dtype or torch's number for one. */
static PyObject *onnx_type_of(const lk_lowering *lowering, PyObject *key) {
    if (!is_something(key)) {
        return key;
    }
    PyObject *type = PyObject_GetItem(lowering->host->onnx_types, key);
    Py_DECREF(key);
    return unless(type, PyExc_KeyError);
}

/* Takes the node. */
static PyObject *inputs_of(PyObject *node) {
    if (!is_something(node)) {
        return node;
    }
    PyObject *size = lk_call(node, "inputsSize", NULL, NULL);
    Py_ssize_t count = 0;
    PyObject *inputs = size && read_index(size, &count) ? PyList_New(0) : NULL;
    for (Py_ssize_t at = 0; inputs && at < count; at++) {
        if (!lk_append(inputs, lk_call_at(node, "inputsAt", at))) {
            Py_CLEAR(inputs);
        }
    }
    Py_XDECREF(size);
    Py_DECREF(node);
    return inputs;
}

FACT(given) {
    if (!lk_is_a(operands[0], lowering->host->value)) {
        return PyBool_FromLong(operands[0] != Py_None);
    }
    PyObject *none = lk_then(lk_call(operands[0], "node", NULL, NULL), "mustBeNone");
    PyObject *result = none ? verdict(PyObject_Not(none)) : NULL;
    Py_XDECREF(none);
    return result;
}

FACT(sizes) { return then(tensor_type(lowering, operands[0]), "varyingSizes"); }

FACT(type) { return onnx_type_of(lowering, then(tensor_type(lowering, operands[0]), "dtype")); }

/* Most constants hold a tensor. Those that stand for a quantized layer's settings hold integers. */
static PyObject *held_by(const lk_lowering *lowering, PyObject *node) {
    PyObject *key = PyUnicode_FromString("value");
    PyObject *kind = key ? lk_call(node, "kindOf", key, NULL) : NULL;
    PyObject *held = kind ? PyObject_CallMethodObjArgs(node, kind, key, NULL) : NULL;
    Py_XDECREF(key);
    Py_XDECREF(kind);
    return held && lk_is_a(held, lowering->host->tensor) ? lk_then(held, "tolist") : held;
}

FACT(constant) {
    if (PyLong_Check(operands[0]) || PyList_Check(operands[0])) {
        return Py_NewRef(operands[0]);
    }
    PyObject *node = maker(lowering, operands[0], "onnx::Constant");
    PyObject *held = is_something(node) ? held_by(lowering, node) : Py_XNewRef(node);
    Py_XDECREF(node);
    return held;
}

FACT(readers) {
    PyObject *listed = lk_call(operands[0], "uses", NULL, NULL);
    PyObject *uses = listed ? PySequence_Tuple(listed) : NULL;
    PyObject *kinds = uses ? PyList_New(0) : NULL;
    (void)lowering;
    for (Py_ssize_t at = 0; kinds && at < PyTuple_Size(uses); at++) {
        if (!lk_append(kinds, lk_then(lk_get(PyTuple_GetItem(uses, at), "user"), "kind"))) {
            Py_CLEAR(kinds);
        }
    }
    Py_XDECREF(listed);
    Py_XDECREF(uses);
    return kinds;
}

FACT(items) { return inputs_of(maker(lowering, operands[0], "prim::ListConstruct")); }

/* Whether inference has found the rank, and each size that we know. -1 with an exception set. */
static int tells_as_much(PyObject *inferred, PyObject *ours) {
    if (!PyList_Check(inferred) || !PyList_Check(ours) ||
        PyList_Size(inferred) != PyList_Size(ours)) {
        return 0;
    }
    int enough = 1;
    for (Py_ssize_t at = 0; enough == 1 && at < PyList_Size(ours); at++) {
        PyObject *size = PySequence_GetItem(ours, at);
        PyObject *found = size ? PySequence_GetItem(inferred, at) : NULL;
        if (!found || size != Py_None) {
            enough = found ? PyObject_RichCompareBool(size, found, Py_EQ) : -1;
        }
        Py_XDECREF(size);
        Py_XDECREF(found);
    }
    return enough;
}

/* A type that says enough is left alone, because it also has the names of its dynamic sizes. */
static int needs_no_type(const lk_lowering *lowering, PyObject *value, PyObject *ours) {
    PyObject *inferred = sizes(lowering, &value);
    PyObject *element = inferred ? type(lowering, &value) : NULL;
    int enough = -1;
    if (element) {
        enough = element == Py_None ? 0 : tells_as_much(inferred, ours);
    }
    Py_XDECREF(inferred);
    Py_XDECREF(element);
    return enough;
}

FACT(shaped) {
    PyObject *note = lowering->host->note_retyped;
    if (!lk_succeeded(PyObject_CallFunctionObjArgs(note, lowering->context, NULL))) {
        return NULL;
    }
    const int settled =
        operands[2] == Py_None ? 1 : needs_no_type(lowering, operands[0], operands[2]);
    if (settled != 0) {
        return settled < 0 ? NULL : Py_NewRef(operands[0]);
    }
    PyObject *model = lk_call(operands[1], "type", NULL, NULL);
    PyObject *wanted = lk_call(model, "with_sizes", operands[2], NULL);
    PyObject *result = wanted ? lk_call(operands[0], "setType", wanted, NULL) : NULL;
    Py_XDECREF(model);
    Py_XDECREF(wanted);
    return result;
}

static PyObject *dtype_of(const lk_lowering *lowering, PyObject *onnx_type) {
    return PyObject_GetItem(lowering->host->dtypes, onnx_type);
}

FACT(tensor) {
    PyObject *options = Py_BuildValue("{sN}", "dtype", dtype_of(lowering, operands[1]));
    PyObject *data = options ? PyTuple_Pack(1, operands[0]) : NULL;
    PyObject *made = data ? PyObject_Call(lowering->host->make_tensor, data, options) : NULL;
    Py_XDECREF(options);
    Py_XDECREF(data);
    return made;
}

FACT(opset) {
    (void)operands;
    return lk_get(lowering->context, "opset");
}

/* Another operator's function may have called ours. */
static PyObject *source(const lk_lowering *lowering) {
    PyObject *node = lk_get(lowering->context, "original_node");
    return of_kind(node, lowering->lowered->name);
}

FACT(source_inputs) {
    (void)operands;
    return inputs_of(source(lowering));
}

FACT(source_output) {
    (void)operands;
    PyObject *node = source(lowering);
    PyObject *output = is_something(node) ? lk_call_at(node, "outputsAt", 0) : Py_XNewRef(node);
    Py_XDECREF(node);
    return output;
}

FACT(onnx_type) {
    PyObject *found = onnx_type_of(lowering, Py_NewRef(operands[0]));
    if (found == Py_None) {
        Py_DECREF(found);
        return lk_refuse(lowering, Py_None, "ONNX has no type for torch's dtype number %S",
                         operands[0]);
    }
    return found;
}

FACT(promoted) {
    PyObject *first = dtype_of(lowering, operands[0]);
    PyObject *second = first ? dtype_of(lowering, operands[1]) : NULL;
    PyObject *promote = lowering->host->promote_types;
    PyObject *common = second ? PyObject_CallFunctionObjArgs(promote, first, second, NULL) : NULL;
    Py_XDECREF(first);
    Py_XDECREF(second);
    return onnx_type_of(lowering, common);
}

FACT(default_float) {
    (void)operands;
    return onnx_type_of(lowering, PyObject_CallNoArgs(lowering->host->default_dtype));
}

#define ENTRY(fact, count, strict, function) [LK_FACT_##fact] = {#fact, count, strict, function}

const lk_fact_entry lk_facts[LK_FACT_COUNT] = {
    ENTRY(KNOWN, 1, 0, known),
    ENTRY(NOT, 1, 0, negation),
    ENTRY(EQUAL, 2, 0, equal),
    ENTRY(LESS, 2, 2, less),
    ENTRY(ADD, 2, 2, add),
    ENTRY(SUBTRACT, 2, 2, subtract),
    ENTRY(MULTIPLY, 2, 2, multiply),
    ENTRY(DIVIDE, 2, 2, divide),
    ENTRY(REMAINDER, 2, 2, modulo),
    ENTRY(RATIO, 2, 2, ratio),
    ENTRY(IS_NUMBER, 1, 0, is_number),
    ENTRY(IS_REAL, 1, 0, is_real),
    ENTRY(IS_LIST, 1, 1, is_list),
    ENTRY(AS_LIST, 1, 1, as_list),
    ENTRY(LENGTH, 1, 1, length),
    ENTRY(RANGE, 2, 2, range),
    ENTRY(ITEM, 2, 2, item),
    ENTRY(SLICE, 3, 3, slice),
    ENTRY(REPLACED, 3, 3, replaced),
    ENTRY(WITHOUT, 2, 1, without),
    ENTRY(CONTAINS, 2, 1, contains),
    ENTRY(GIVEN, 1, 0, given),
    ENTRY(SIZES, 1, 1, sizes),
    ENTRY(TYPE, 1, 1, type),
    ENTRY(CONSTANT, 1, 1, constant),
    ENTRY(ITEMS, 1, 1, items),
    ENTRY(READERS, 1, 1, readers),
    ENTRY(SHAPED, 3, 1, shaped),
    ENTRY(TENSOR, 2, 0, tensor),
    ENTRY(OPSET, 0, 0, opset),
    ENTRY(SOURCE_INPUTS, 0, 0, source_inputs),
    ENTRY(SOURCE_OUTPUT, 0, 0, source_output),
    ENTRY(ONNX_TYPE, 1, 1, onnx_type),
    ENTRY(PROMOTED, 2, 2, promoted),
    ENTRY(DEFAULT_FLOAT, 0, 0, default_float),
};

PyObject *lk_fact_of(const lk_lowering *lowering, lk_fact fact, PyObject *const *operands) {
    for (size_t at = 0; at < lk_facts[fact].strict; at++) {
        if (operands[at] == Py_None) {
            return Py_NewRef(Py_None);
        }
    }
    return fact < LK_FACT_GIVEN ? lk_facts[fact].of(lowering, operands)
                                : lowering->emitter->fact(lowering, fact, operands);
}

static PyObject *graph_fact(const lk_lowering *lowering, lk_fact fact, PyObject *const *operands) {
    return lk_facts[fact].of(lowering, operands);
}

static PyObject *helper(const lk_lowering *lowering, PyObject *name) {
    return PyObject_GetItem(lowering->host->helpers, name);
}

static PyObject *refusal(const lk_lowering *lowering, PyObject *cause, PyObject *value) {
    return PyObject_CallFunction(lowering->host->refusal, "sOO", lowering->lowered->name, cause,
                                 value);
}

const lk_emitter lk_torchscript_emitter = {lk_add_node, graph_fact, helper, refusal};
