/* The threads that share a kernel's work. */
#pragma once

#include "kernels.h"

typedef void task_fn(const void *job, isize task);

void pool_resize(int num_threads);
int pool_size(void);

/* Runs tasks 0 to num_tasks - 1, on the calling thread too, and returns when all are done. */
void pool_run(task_fn *run, const void *job, isize num_tasks);

/* A buffer of at least this many floats. It belongs to the calling thread until its next call. */
float *pool_scratch(isize num_floats);
