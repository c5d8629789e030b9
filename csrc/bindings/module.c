#define LK_IMPORTS_NUMPY
#include "bindings/bindings.h"

#include "python/areas.h"

#include <errno.h>
#include <stdlib.h>

PyObject *lk_raise(const lk_status *status) {
    switch (status->code) {
    case LK_STOPPED:
        break;
    case LK_OS_ERROR:
        errno = status->os_error;
        PyErr_SetFromErrno(PyExc_OSError);
        break;
    case LK_NO_MEMORY:
        PyErr_Format(PyExc_MemoryError, "%s", status->message);
        break;
    case LK_OVERFLOW:
        PyErr_Format(PyExc_OverflowError, "%s", status->message);
        break;
    default:
        PyErr_Format(PyExc_ValueError, "%s", status->message);
    }
    return NULL;
}

lk_engine lk_engine_of(PyObject *module, Py_ssize_t threads) {
    const lk_module_state *state = PyModule_GetState(module);
    return (lk_engine){.kernels = state->kernels, .threads = threads > 1 ? (size_t)threads : 1};
}

static int choose_tier(PyObject *module) {
    lk_tier tier;
    lk_status status;
    if (!lk_tier_find(getenv("LOWERKIT_CPU"), &tier, &status)) {
        PyErr_Format(PyExc_ImportError, "LOWERKIT_CPU: %s", status.message);
        return -1;
    }
    lk_module_state *state = PyModule_GetState(module);
    state->kernels = lk_tier_kernels(tier);
    return PyModule_AddStringConstant(module, "CPU_TIER", lk_tier_name(tier));
}

static int import_numpy(PyObject *module) {
    (void)module;
    return PyArray_ImportNumPyAPI();
}

// clang-format off
static PyModuleDef_Slot slots[] = {
    {Py_mod_exec, (void *)import_numpy},
    {Py_mod_exec, (void *)choose_tier},
    {Py_mod_exec, (void *)lk_add_tensor_area},
    {Py_mod_exec, (void *)lk_add_dlpack_area},
    {Py_mod_exec, (void *)lk_add_stream_area},
    {Py_mod_exec, (void *)lk_add_lender_area},
    {Py_mod_exec, (void *)lk_add_onnx_area},
    {Py_mod_exec, (void *)lk_add_ir_area},
    {Py_mod_exec, (void *)lk_add_tosa_area},
    {Py_mod_exec, (void *)lk_add_opset_area},
    {Py_mod_exec, (void *)lk_add_nnapi_area},
    {Py_mod_exec, (void *)lk_add_map_area},
    {Py_mod_exec, (void *)lk_add_tracing_area},
    {0, NULL},
};
// clang-format on

static PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "lowerkit._C",
    .m_doc = "lowerkit's C core. _C.pyi describes its functions.",
    .m_size = sizeof(lk_module_state),
    .m_slots = slots,
};

// NOLINTNEXTLINE(misc-use-internal-linkage): Python finds it by name
PyMODINIT_FUNC PyInit__C(void) { return PyModuleDef_Init(&definition); }
