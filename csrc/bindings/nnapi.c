/* Lowers a graph, and hands back the blob, the weights and the load-time script. */
#include "bindings/nnapi_records.h"

#include <string.h>

#include "nnapi/blob.h"
#include "nnapi/sizes.h"

/* Places in the record of a constant. */
enum { RECORD_ARRAY = 0, RECORD_TENSOR = 4 };

typedef PyObject *(*item_maker)(void *context, size_t index);

static PyObject *tuple_of(size_t count, item_maker make, void *context) {
    PyObject *tuple = PyTuple_New((Py_ssize_t)count);
    for (size_t index = 0; tuple && index < count; index++) {
        PyObject *item = make(context, index);
        if (!item || PyTuple_SetItem(tuple, (Py_ssize_t)index, item) < 0) {
            Py_CLEAR(tuple);
        }
    }
    return tuple;
}

static PyObject *problem_at(void *problems, size_t index) {
    const nn_problem *problem = (nn_problem *)problems + index;
    const char *cause = problem->cause.message;
    return Py_BuildValue("inN", problem->place, (Py_ssize_t)problem->index,
                         PyUnicode_DecodeUTF8(cause, (Py_ssize_t)strlen(cause), "replace"));
}

static PyObject *term_at(void *sizes, size_t axis) {
    return PyUnicode_FromString(nn_term_of(((nn_size *)sizes)[axis]).text);
}

static PyObject *output_at(void *graph, size_t index) {
    nn_tensor *output = &NN_ITEMS(nn_tensor, ((nn_graph *)graph)->outputs)[index];
    return Py_BuildValue("NidLi", tuple_of((size_t)output->rank, term_at, output->shape),
                         output->type, output->grid.scale, (long long)output->grid.zero_point,
                         output->nhwc);
}

static PyObject *extent_at(void *shape, size_t axis) {
    return PyLong_FromSsize_t(((ptrdiff_t *)shape)[axis]);
}

/* The weights that need a copy are put side by side in blocks of this size. A block is large enough
 * to get huge pages, and small enough for malloc to keep it for the next model. */
#define BLOCK_BYTES (30 * LK_MIB)

typedef struct {
    const nn_model *model;
    lk_engine engine;
    size_t wanted; /* bytes that the remaining weights need */
    PyObject *block;
    char *next;
    size_t left;
} weight_store;

static size_t room_for(const nn_constant *weight, const lk_view *view) {
    const bool is_ready = weight->owner && !weight->is_signed && lk_view_is_contiguous(view);
    return is_ready ? 0 : (lk_view_bytes(view) + LK_CACHE_LINE - 1) / LK_CACHE_LINE * LK_CACHE_LINE;
}

static bool make_room(weight_store *store, size_t room) {
    if (room <= store->left) {
        return true;
    }
    store->left = lk_max(room, lk_min(store->wanted, BLOCK_BYTES));
    PyArray_Descr *bytes = PyArray_DescrFromType(NPY_UINT8);
    Py_XDECREF(store->block);
    store->block = lk_new_array(bytes, 1, &(npy_intp){(npy_intp)store->left}, store->left);
    Py_DECREF(bytes);
    store->next = store->block ? PyArray_DATA((PyArrayObject *)store->block) : NULL;
    return store->block != NULL;
}

static PyObject *copy_of(weight_store *store, const nn_constant *weight, const lk_view *view) {
    const int by_size[] = {[1] = NPY_UINT8, [2] = NPY_INT16, [4] = NPY_INT32};
    const size_t room = room_for(weight, view);
    if (!make_room(store, room) ||
        !lk_copy_all(&store->engine, view, nn_weight_cast(weight), store->next)) {
        return NULL;
    }
    PyArray_Descr *type =
        PyArray_DescrFromType(weight->type == NN_FLOAT ? NPY_FLOAT32 : by_size[view->item_size]);
    PyObject *array = lk_array_over(type, weight->rank, (const npy_intp *)weight->shape,
                                    store->next, Py_NewRef(store->block));
    Py_DECREF(type);
    store->next += room;
    store->left -= room;
    store->wanted -= room;
    return array;
}

/* Whether a weight that needs no copy is the very tensor that the model holds. */
static bool is_unchanged(const nn_constant *weight) {
    PyArrayObject *array = (PyArrayObject *)PyTuple_GetItem(weight->owner, RECORD_ARRAY);
    return weight->type == NN_FLOAT && PyArray_NDIM(array) == weight->rank &&
           PyArray_IS_C_CONTIGUOUS(array) &&
           memcmp(PyArray_DIMS(array), weight->shape, (size_t)weight->rank * sizeof(npy_intp)) == 0;
}

static PyObject *weight_at(void *context, size_t index) {
    weight_store *store = context;
    nn_constant *weight = &NN_ITEMS(nn_constant, store->model->weights)[index];
    lk_view view;
    lk_status status;
    if (!nn_weight_view(weight, &view, &status)) {
        return lk_raise(&status);
    }
    const bool needs_copy = room_for(weight, &view) > 0;
    PyObject *data = needs_copy ? copy_of(store, weight, &view)
                                : Py_NewRef(PyTuple_GetItem(weight->owner, RECORD_TENSOR));
    if (!data || (!needs_copy && is_unchanged(weight))) {
        return data;
    }
    const size_t rank = (size_t)weight->rank;
    ptrdiff_t strides[NN_MAX_RANK];
    ptrdiff_t stride = 1;
    for (size_t axis = rank; axis-- > 0; stride *= weight->shape[axis]) {
        strides[axis] = stride;
    }
    return Py_BuildValue("NNNidL", data, tuple_of(rank, extent_at, weight->shape),
                         tuple_of(rank, extent_at, strides), weight->type, weight->grid.scale,
                         (long long)weight->grid.zero_point);
}

static PyObject *weights_of(const nn_model *model, lk_engine engine) {
    const size_t count = NN_COUNT(nn_constant, model->weights);
    size_t total = 0;
    for (size_t index = 0; index < count; index++) {
        const nn_constant *weight = &NN_ITEMS(nn_constant, model->weights)[index];
        lk_view view;
        lk_status status;
        if (!nn_weight_view(weight, &view, &status)) {
            return lk_raise(&status);
        }
        if (!lk_checked_add(total, room_for(weight, &view), &total)) {
            return PyErr_NoMemory();
        }
    }
    weight_store store = {.model = model, .engine = engine, .wanted = total};
    PyObject *weights = tuple_of(count, weight_at, &store);
    Py_XDECREF(store.block);
    return weights;
}

static PyObject *results_of(nn_graph *graph, lk_engine engine) {
    nn_model *model = &graph->model;
    PyObject *results = NULL;
    PyObject *weights = NULL;
    PyObject *blob = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)nn_blob_size(model));
    if (!blob) {
        goto done;
    }
    if (!nn_write_blob(model, PyBytes_AsString(blob))) {
        lk_raise(&model->status);
        goto done;
    }
    weights = weights_of(model, engine);
    if (weights) {
        results =
            Py_BuildValue("()(OOs#N)", blob, weights, model->script.data ? model->script.data : "",
                          (Py_ssize_t)model->script.size,
                          tuple_of(NN_COUNT(nn_tensor, graph->outputs), output_at, graph));
    }
done:
    Py_XDECREF(blob);
    Py_XDECREF(weights);
    return results;
}

static PyObject *nnapi_lower(PyObject *module, PyObject *args) {
    PyObject *values;
    PyObject *inputs;
    PyObject *nodes;
    Py_ssize_t result;
    Py_ssize_t threads;
    if (!PyArg_ParseTuple(args, "O!O!O!nn", &PyTuple_Type, &values, &PyTuple_Type, &inputs,
                          &PyTuple_Type, &nodes, &result, &threads)) {
        return NULL;
    }
    nn_graph graph = {0};
    PyObject *answer = NULL;
    if (!lk_read_nnapi_graph(&graph, values, inputs, nodes, result)) {
        goto done;
    }
    if (!nn_lower(&graph)) {
        lk_raise(&graph.model.status);
    } else if (graph.problems.size > 0) {
        const size_t count = NN_COUNT(nn_problem, graph.problems);
        answer = Py_BuildValue("NO", tuple_of(count, problem_at, graph.problems.data), Py_None);
    } else {
        answer = results_of(&graph, lk_engine_of(module, threads));
    }
done:
    nn_graph_free(&graph);
    return answer;
}

int lk_add_nnapi_area(PyObject *module) {
    static PyMethodDef functions[] = {
        {"nnapi_lower", nnapi_lower, METH_VARARGS, NULL},
        {NULL, NULL, 0, NULL},
    };
    return PyModule_AddFunctions(module, functions);
}
