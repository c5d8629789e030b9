/* Threads that live for one piece of work. With no pool, there is nothing for fork() to break. */
#ifndef LK_CORE_THREAD_H
#define LK_CORE_THREAD_H

#include <stdbool.h>
#include <stddef.h>

#ifdef _WIN32
typedef void *lk_thread_handle;
#else
#include <pthread.h>
typedef pthread_t lk_thread_handle;
#endif

/* Memory bandwidth runs out well before this. */
#define LK_MAX_THREADS 16

/* Starts as {0}, and must stay in place until lk_task_wait returns. */
typedef struct {
    void (*work)(void *context);
    void *context;
    lk_thread_handle thread;
    bool running;
} lk_task;

/* Runs work(context) on a new thread, or right here if the system has none to give. */
void lk_task_start(lk_task *task, void (*work)(void *context), void *context);

/* Does nothing for a task that is not running. */
void lk_task_wait(lk_task *task);

/* Calls work(context, part) for each part below `parts` (LK_MAX_THREADS at most), side by side. */
void lk_parallel_for(size_t parts, void (*work)(void *context, size_t part), void *context);

#endif
