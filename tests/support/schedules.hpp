// Ways of running a bundle's tasks, all of which must give the same bits.
#include <chrono>
#include <thread>
#include <vector>

#include "glowbridge_thread_pool.hpp"

using Task = void (*)(void *, int);

static int divided_calls;

static void backward(void *, int count, Task task, void *data) {
  ++divided_calls;
  while (count-- > 0) task(data, count);
}

// Each task gets a new thread, so ThreadSanitizer sees every pair of tasks as concurrent. The
// first starts late, and on x86 all start in another floating-point mode than the caller's.
static void apart(void *, int count, Task task, void *data) {
  std::vector<std::thread> threads;
  for (int index = 0; index < count; ++index) {
    threads.emplace_back([=] {
      if (index == 0) std::this_thread::sleep_for(std::chrono::microseconds(200));
#if defined(__SSE2__)
      constexpr unsigned kRoundTowardZero = 0x6000;
      __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | kRoundTowardZero);
#endif
      task(data, index);
    });
  }
  for (std::thread &thread : threads) thread.join();
}

static const glowbridge_workers kBackward = {backward, nullptr}, kApart = {apart, nullptr};
