/* Lowers a graph, and hands back the blob, the weights and the load-time script. */
#include "bindings/nnapi_records.h"

#include <string.h>

#include "nnapi/blob.h"
#include "nnapi/sizes.h"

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

/* Weights that need a copy share one block, which is large enough to get huge pages. */
typedef struct {
    const nn_model *model;
    lk_engine engine;
    PyObject *block;
    char *next;
} weight_store;

static size_t room_for(const nn_constant *weight, const lk_view *view) {
    const bool is_ready = weight->owner && !weight->is_signed && lk_view_is_contiguous(view);
    return is_ready ? 0 : (lk_view_bytes(view) + LK_CACHE_LINE - 1) / LK_CACHE_LINE * LK_CACHE_LINE;
}

static PyObject *copy_of(weight_store *store, const nn_constant *weight, const lk_view *view) {
    const int by_size[] = {[1] = NPY_UINT8, [2] = NPY_INT16, [4] = NPY_INT32};
    if (!lk_copy_all(&store->engine, view, nn_weight_cast(weight), store->next)) {
        return NULL;
    }
    PyArray_Descr *type =
        PyArray_DescrFromType(weight->type == NN_FLOAT ? NPY_FLOAT32 : by_size[view->item_size]);
    PyObject *array = lk_array_over(type, weight->rank, (const npy_intp *)weight->shape,
                                    store->next, Py_NewRef(store->block));
    Py_DECREF(type);
    store->next += room_for(weight, view);
    return array;
}

static PyObject *weight_at(void *context, size_t index) {
    weight_store *store = context;
    nn_constant *weight = &NN_ITEMS(nn_constant, store->model->weights)[index];
    lk_view view;
    lk_status status;
    if (!nn_weight_view(weight, &view, &status)) {
        return lk_raise(&status);
    }
    PyObject *data = room_for(weight, &view) ? copy_of(store, weight, &view)
                                             : Py_NewRef(PyTuple_GetItem(weight->owner, 4));
    if (!data) {
        return NULL;
    }
    return Py_BuildValue("NNidL", data, tuple_of((size_t)weight->rank, extent_at, weight->shape),
                         weight->type, weight->grid.scale, (long long)weight->grid.zero_point);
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
    PyArray_Descr *bytes = PyArray_DescrFromType(NPY_UINT8);
    weight_store store = {model, engine,
                          lk_new_array(bytes, 1, &(npy_intp){(npy_intp)total}, total), NULL};
    Py_DECREF(bytes);
    if (!store.block) {
        return NULL;
    }
    store.next = PyArray_DATA((PyArrayObject *)store.block);
    PyObject *weights = tuple_of(count, weight_at, &store);
    Py_DECREF(store.block);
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
