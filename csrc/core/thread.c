#include "core/thread.h"

#ifdef _WIN32
#include <process.h>
#include <windows.h>

static unsigned __stdcall enter(void *argument) {
    const lk_task *task = argument;
    task->work(task->context);
    return 0;
}

static bool spawn(lk_task *task) {
    task->thread = (void *)_beginthreadex(NULL, 0, enter, task, 0, NULL);
    return task->thread != NULL;
}

static void join(lk_task *task) {
    WaitForSingleObject(task->thread, INFINITE);
    CloseHandle(task->thread);
}
#else
static void *enter(void *argument) {
    const lk_task *task = argument;
    task->work(task->context);
    return NULL;
}

static bool spawn(lk_task *task) { return pthread_create(&task->thread, NULL, enter, task) == 0; }

static void join(lk_task *task) { pthread_join(task->thread, NULL); }
#endif

void lk_task_start(lk_task *task, void (*work)(void *context), void *context) {
    task->work = work;
    task->context = context;
    task->running = spawn(task);
    if (!task->running) {
        work(context);
    }
}

void lk_task_wait(lk_task *task) {
    if (task->running) {
        join(task);
        task->running = false;
    }
}

typedef struct {
    lk_task task;
    void (*work)(void *context, size_t part);
    void *context;
    size_t part;
} part_task;

static void run_part(void *argument) {
    const part_task *task = argument;
    task->work(task->context, task->part);
}

void lk_parallel_for(size_t parts, void (*work)(void *context, size_t part), void *context) {
    part_task tasks[LK_MAX_THREADS];
    for (size_t part = 1; part < parts; part++) {
        tasks[part] = (part_task){.work = work, .context = context, .part = part};
        lk_task_start(&tasks[part].task, run_part, &tasks[part]);
    }
    work(context, 0);
    for (size_t part = 1; part < parts; part++) {
        lk_task_wait(&tasks[part].task);
    }
}
