// How a program lends its threads to a bundle that was compiled with --threads.
#ifndef GLOWBRIDGE_WORKERS_H
#define GLOWBRIDGE_WORKERS_H

#ifdef __cplusplus
extern "C" {
#endif

// `parallel_for` must call `task(data, index)` once for each index from 0 to `count - 1`, and return
// when all those calls have returned. It may make them on any threads, the calling one included, and
// in any order: a task never waits for another. As when a thread is started and joined, the tasks
// must see what the caller wrote before, and the caller what they wrote.
typedef struct glowbridge_workers {
  void (*parallel_for)(void *context, int count, void (*task)(void *data, int index), void *data);
  void *context;  // It is passed to `parallel_for`.
} glowbridge_workers;

#ifdef __cplusplus
}
#endif

#endif  // GLOWBRIDGE_WORKERS_H
