/* Threads that live for one piece of work. With no pool, there is nothing for fork() to break. */
#ifndef LK_CORE_THREAD_H
#define LK_CORE_THREAD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
typedef void *lk_thread_handle;
typedef struct {
    void *lock;    /* SRWLOCK */
    void *changed; /* CONDITION_VARIABLE */
} lk_monitor;
#define LK_MONITOR_INITIALIZER {NULL, NULL}
#else
#include <pthread.h>
typedef pthread_t lk_thread_handle;
typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
} lk_monitor;
#define LK_MONITOR_INITIALIZER {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER}
#endif

/* The most threads in one call. Memory bandwidth runs out well before this. */
#define LK_MAX_THREADS 16

/* Starts as {0}, and must stay in place until lk_task_wait returns. */
typedef struct {
    void (*work)(void *context);
    void *context;
    lk_thread_handle thread;
    bool running;
} lk_task;

/* Runs work(context) on a new thread. False if the system has none to give. */
bool lk_task_start(lk_task *task, void (*work)(void *context), void *context);

/* Waits for the task's thread to end. Does nothing for a task that is not running. */
void lk_task_wait(lk_task *task);

/* Calls work(context, part) for each part below `parts` (LK_MAX_THREADS at most), side by side. */
void lk_parallel_for(size_t parts, void (*work)(void *context, size_t part), void *context);

/* How many cores have nothing to run at this moment, or SIZE_MAX if the system does not say. */
size_t lk_idle_cores(void);

/* The id of this process. A change shows that we are in a forked child, which has none of its
 * parent's other threads. */
int64_t lk_process_id(void);

/* A monitor is a lock, whose holder can wait for another thread to change what it guards. */
void lk_monitor_enter(lk_monitor *monitor);
void lk_monitor_leave(lk_monitor *monitor);
void lk_monitor_leave_changed(lk_monitor *monitor);

/* Waits for another thread to signal a change, and may also return without one. `tries` counts the
 * earlier calls that waited for the same thing: the first few only yield, since waking a thread
 * takes longer than most waits last. */
void lk_monitor_wait(lk_monitor *monitor, size_t tries);

void lk_monitor_destroy(lk_monitor *monitor);

#endif
