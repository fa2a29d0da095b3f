// Runs the tasks of a kernel call (see tasks.hpp) on the workers that the caller has lent.
#pragma once

#include "tasks.hpp"

// The bundle's glowbridge_workers.h has the same definition, and explains it.
#ifndef GLOWBRIDGE_WORKERS_H
struct glowbridge_workers {
  void (*parallel_for)(void* context, int count, void (*task)(void* data, int index), void* data);
  void* context;
};
#endif

namespace gb {
namespace {

// The thread's control register, which says how floats are rounded and whether subnormals count as
// zero. It is read on x86 and AArch64 only.
#if defined(__GNUC__) && defined(__SSE2__)
GB_INLINE uint64_t float_mode() { return __builtin_ia32_stmxcsr() & ~0x3Fu; }  // without the flags
GB_INLINE void set_float_mode(uint64_t mode) {
  __builtin_ia32_ldmxcsr(static_cast<unsigned>(mode));
}
#elif defined(__GNUC__) && defined(__aarch64__)
GB_INLINE uint64_t float_mode() {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
GB_INLINE void set_float_mode(uint64_t mode) {
  __asm__ volatile("msr fpcr, %0" ::"r"(mode) : "memory");
}
#else
GB_INLINE uint64_t float_mode() { return 0; }
GB_INLINE void set_float_mode(uint64_t) {}
#endif

// Every task computes in the calling thread's floating-point mode, whichever thread runs it.
template <class Body>
struct Job {
  Body body;
  int count;
  uint64_t mode;

  GB_KERNEL static void run(void* data, int index) {
    const Job& job = *static_cast<const Job*>(data);
    const uint64_t own = float_mode();
    if (own != job.mode) set_float_mode(job.mode);
    job.body(Task{index, job.count});
    if (own != job.mode) set_float_mode(own);
  }
};

// Calls `body` with each of `count` tasks, and returns when all are done. `workers` may be null.
template <class Body>
GB_INLINE void run_tasks(const glowbridge_workers* workers, int count, Body body) {
  Job<Body> job{body, count, float_mode()};
  if (workers != nullptr && count > 1) {
    return workers->parallel_for(workers->context, count, Job<Body>::run, &job);
  }
  GB_NO_UNROLL
  for (int index = 0; index < count; ++index) Job<Body>::run(&job, index);
}

// Returns how many tasks to make of work that depends on a run-time length.
GB_INLINE int task_count(int64_t work, int64_t least_per_task, int most) {
  if (work >= most * least_per_task) return most;
  return max_size(static_cast<int>(work / least_per_task), 1);
}

// Returns a task's own copy of a scratch buffer. The copies are `pitch` elements apart.
template <class T>
GB_INLINE T* own_scratch(T* first, Task task, ptrdiff_t pitch) {
  return first + task.index * pitch;
}

// Runs one of two independent blocks that can't fail, or both if there is only one task.
template <class First, class Second>
GB_INLINE void side_by_side(Task task, First first, Second second) {
  if (task.index == 0) first();
  if (task.index == task.count - 1) second();
}

}  // namespace
}  // namespace gb
