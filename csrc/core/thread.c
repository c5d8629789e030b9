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

void lk_monitor_enter(lk_monitor *monitor) { AcquireSRWLockExclusive((PSRWLOCK)&monitor->lock); }

void lk_monitor_leave(lk_monitor *monitor) { ReleaseSRWLockExclusive((PSRWLOCK)&monitor->lock); }

void lk_monitor_destroy(lk_monitor *monitor) { (void)monitor; }

static void wake_all(lk_monitor *monitor) {
    WakeAllConditionVariable((PCONDITION_VARIABLE)&monitor->changed);
}

static void sleep_until_woken(lk_monitor *monitor) {
    SleepConditionVariableSRW((PCONDITION_VARIABLE)&monitor->changed, (PSRWLOCK)&monitor->lock,
                              INFINITE, 0);
}

static void yield_core(void) { SwitchToThread(); }

int64_t lk_process_id(void) { return GetCurrentProcessId(); }
#else
#include <sched.h>
#include <unistd.h>

static void *enter(void *argument) {
    const lk_task *task = argument;
    task->work(task->context);
    return NULL;
}

static bool spawn(lk_task *task) { return pthread_create(&task->thread, NULL, enter, task) == 0; }

static void join(lk_task *task) { pthread_join(task->thread, NULL); }

void lk_monitor_enter(lk_monitor *monitor) { pthread_mutex_lock(&monitor->lock); }

void lk_monitor_leave(lk_monitor *monitor) { pthread_mutex_unlock(&monitor->lock); }

void lk_monitor_destroy(lk_monitor *monitor) {
    pthread_cond_destroy(&monitor->changed);
    pthread_mutex_destroy(&monitor->lock);
}

static void wake_all(lk_monitor *monitor) { pthread_cond_broadcast(&monitor->changed); }

static void sleep_until_woken(lk_monitor *monitor) {
    pthread_cond_wait(&monitor->changed, &monitor->lock);
}

static void yield_core(void) { sched_yield(); }

int64_t lk_process_id(void) { return getpid(); }
#endif

#ifdef __linux__
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

size_t lk_idle_cores(void) {
    static atomic_int cores; /* kept, since asking takes longer than all the rest */
    if (cores <= 0) {
        cores = (int)sysconf(_SC_NPROCESSORS_ONLN);
    }
    /* Three averages, and then the threads that are running or ready to, as in "2/345". */
    char text[128] = {0};
    const int file = open("/proc/loadavg", O_RDONLY | O_CLOEXEC);
    if (file < 0) {
        return SIZE_MAX;
    }
    char *slash = read(file, text, sizeof text - 1) > 0 ? strchr(text, '/') : NULL;
    close(file);
    if (!slash || cores <= 0) {
        return SIZE_MAX;
    }
    *slash = '\0';
    const char *field = strrchr(text, ' ');
    const size_t running = strtoull(field ? field : text, NULL, 10);
    return (size_t)cores > running ? (size_t)cores - running : 0;
}
#else
size_t lk_idle_cores(void) { return SIZE_MAX; }
#endif

/* How often a waiting thread yields before it sleeps: about a third of a millisecond on an idle
 * core. */
#define TRIES_BEFORE_SLEEP 1000

void lk_monitor_leave_changed(lk_monitor *monitor) {
    lk_monitor_leave(monitor);
    wake_all(monitor);
}

void lk_monitor_wait(lk_monitor *monitor, size_t tries) {
    if (tries >= TRIES_BEFORE_SLEEP) {
        sleep_until_woken(monitor);
        return;
    }
    lk_monitor_leave(monitor);
    yield_core();
    lk_monitor_enter(monitor);
}

bool lk_task_start(lk_task *task, void (*work)(void *context), void *context) {
    task->work = work;
    task->context = context;
    task->running = spawn(task);
    return task->running;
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
        if (!lk_task_start(&tasks[part].task, run_part, &tasks[part])) {
            work(context, part);
        }
    }
    work(context, 0);
    for (size_t part = 1; part < parts; part++) {
        lk_task_wait(&tasks[part].task);
    }
}
