/* Makes one chosen allocation or system call of the extension fail. faults.py drives it.
 *
 * It is linked only into the sanitized build, where the linker's --wrap sends the extension's calls
 * here: the Makefile wraps each name for which this file has a __wrap_ function. */
#define _GNU_SOURCE
#include <Python.h>

#include <errno.h>
#include <link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <unwind.h>

/* As in faults.py. */
typedef enum { NONE, MEMORY, OBJECT, THREAD, WRITE, READ, SIGNAL, SHORT } fault;

static _Atomic fault armed;
static atomic_llong turns_left;

static bool is_due(fault kind) { return armed == kind && atomic_fetch_sub(&turns_left, 1) == 0; }

/* ---- The C library */

static bool fails(fault kind, int error) {
    const bool due = is_due(kind);
    errno = due ? error : errno;
    return due;
}

static bool write_fails(void) { return fails(WRITE, ENOSPC) || fails(SIGNAL, EINTR); }

static bool read_fails(void) { return fails(READ, EIO) || fails(SIGNAL, EINTR); }

static size_t taken(size_t size) { return is_due(SHORT) ? (size + 2) / 3 : size; }

static bool object_fails(void) { return is_due(OBJECT) && !PyErr_NoMemory(); }

#define WRAP(name, type, parameters, refuses, refusal, arguments)                                  \
    type __real_##name parameters;                                                                 \
    type __wrap_##name parameters { return refuses ? refusal : __real_##name arguments; }

// clang-format off
WRAP(malloc, void *, (size_t size), is_due(MEMORY), NULL, (size))
WRAP(calloc, void *, (size_t count, size_t size), is_due(MEMORY), NULL, (count, size))
WRAP(realloc, void *, (void *old, size_t size), is_due(MEMORY), NULL, (old, size))
WRAP(pthread_create, int,
     (pthread_t *thread, const pthread_attr_t *options, void *(*run)(void *), void *context),
     is_due(THREAD), EAGAIN, (thread, options, run, context))
WRAP(write, ssize_t, (int file, const void *data, size_t size),
     write_fails(), -1, (file, data, taken(size)))
WRAP(fallocate, int, (int file, int mode, off_t at, off_t size),
     write_fails(), -1, (file, mode, at, size))
WRAP(pread, ssize_t, (int file, void *data, size_t size, off_t at),
     read_fails(), -1, (file, data, taken(size), at))

/* These mostly reuse a freed object, and so seldom reach the allocator. */
WRAP(PyList_New, PyObject *, (Py_ssize_t size), object_fails(), NULL, (size))
WRAP(PyTuple_New, PyObject *, (Py_ssize_t size), object_fails(), NULL, (size))
WRAP(PyDict_New, PyObject *, (void), object_fails(), NULL, ())

/* And any call back into Python may run out of memory. */
WRAP(PyObject_GetAttr, PyObject *, (PyObject *owner, PyObject *name),
     object_fails(), NULL, (owner, name))
WRAP(PyObject_Call, PyObject *, (PyObject *function, PyObject *arguments, PyObject *named),
     object_fails(), NULL, (function, arguments, named))
WRAP(PyObject_CallObject, PyObject *, (PyObject *function, PyObject *arguments),
     object_fails(), NULL, (function, arguments))
WRAP(PyObject_CallNoArgs, PyObject *, (PyObject *function), object_fails(), NULL, (function))
WRAP(PyIter_Next, PyObject *, (PyObject *iterator), object_fails(), NULL, (iterator))
// clang-format on

PyObject *__real_PyObject_CallFunctionObjArgs(PyObject *function, ...);

PyObject *__wrap_PyObject_CallFunctionObjArgs(PyObject *function, ...) {
    PyObject *given[7] = {NULL};
    va_list arguments;
    va_start(arguments, function);
    for (size_t at = 0; (given[at] = va_arg(arguments, PyObject *)); at++) {
    }
    va_end(arguments);
    return object_fails()
               ? NULL
               : __real_PyObject_CallFunctionObjArgs(function, given[0], given[1], given[2],
                                                     given[3], given[4], given[5], NULL);
}

/* ---- Python's allocator. _testcapi.set_nomemory would also fail the allocations of torch's
 * bindings and of the interpreter's loop, which can crash on that. So this fails only those that
 * the extension's own calls of Python and NumPy make. */

/* The bindings are compiled with -finstrument-functions. */
static _Thread_local size_t open_bindings;

void __cyg_profile_func_enter(void *function, void *caller) {
    (void)function, (void)caller;
    open_bindings++;
}

void __cyg_profile_func_exit(void *function, void *caller) {
    (void)function, (void)caller;
    open_bindings--;
}

typedef struct {
    uintptr_t start;
    uintptr_t size;
} code_range;

static code_range ours, python, numpy;

static bool holds(code_range range, uintptr_t address) {
    return address - range.start < range.size;
}

static int note_library(struct dl_phdr_info *library, size_t size, void *context) {
    (void)size, (void)context;
    for (size_t index = 0; index < library->dlpi_phnum; index++) {
        const ElfW(Phdr) *header = &library->dlpi_phdr[index];
        const code_range range = {library->dlpi_addr + header->p_vaddr, header->p_memsz};
        if (header->p_type == PT_LOAD && header->p_flags & PF_X) {
            ours = holds(range, (uintptr_t)note_library) ? range : ours;
            python = holds(range, (uintptr_t)PyMem_SetAllocator) ? range : python;
            numpy = strstr(library->dlpi_name, "_multiarray_umath") ? range : numpy;
        }
    }
    return 0;
}

typedef struct {
    bool is_past_hook;
    bool is_ours;
} search;

static _Unwind_Reason_Code look_at_frame(struct _Unwind_Context *frame, void *context) {
    search *found = context;
    const uintptr_t address = _Unwind_GetIP(frame);
    if (_Unwind_GetRegionStart(frame) == (uintptr_t)_PyEval_EvalFrameDefault) {
        return _URC_END_OF_STACK;
    }
    if (holds(python, address) || holds(numpy, address)) {
        found->is_past_hook = true;
    } else if (found->is_past_hook) {
        found->is_ours = holds(ours, address);
        return _URC_END_OF_STACK;
    }
    return _URC_NO_REASON;
}

static bool allocation_fails(void) {
    search found = {0};
    if (armed == OBJECT && open_bindings > 0 && turns_left >= 0) {
        _Unwind_Backtrace(look_at_frame, &found);
    }
    return found.is_ours && is_due(OBJECT);
}

static void *hook_malloc(void *context, size_t size) {
    const PyMemAllocatorEx *real = context;
    return allocation_fails() ? NULL : real->malloc(real->ctx, size);
}

static void *hook_calloc(void *context, size_t count, size_t size) {
    const PyMemAllocatorEx *real = context;
    return allocation_fails() ? NULL : real->calloc(real->ctx, count, size);
}

static void *hook_realloc(void *context, void *old, size_t size) {
    const PyMemAllocatorEx *real = context;
    return allocation_fails() ? NULL : real->realloc(real->ctx, old, size);
}

static void hook_free(void *context, void *old) {
    const PyMemAllocatorEx *real = context;
    real->free(real->ctx, old);
}

/* ---- For faults.py */

void faults_install(void) {
    static const PyMemAllocatorDomain domains[] = {PYMEM_DOMAIN_MEM, PYMEM_DOMAIN_OBJ};
    static PyMemAllocatorEx real[2];
    dl_iterate_phdr(note_library, NULL);
    for (size_t index = 0; index < 2; index++) {
        PyMem_GetAllocator(domains[index], &real[index]);
        PyMem_SetAllocator(
            domains[index],
            &(PyMemAllocatorEx){&real[index], hook_malloc, hook_calloc, hook_realloc, hook_free});
    }
}

/* The call of this kind that comes after `turns` others fails. */
void faults_arm(int kind, int turns) {
    turns_left = turns;
    armed = (fault)kind;
}

/* Returns whether that call came. */
int faults_disarm(void) {
    armed = NONE;
    return turns_left < 0;
}

/* Threads start however busy the machine is, so that their faults always come. */
size_t __wrap_lk_idle_cores(void) { return SIZE_MAX; }
