// A ready pool of std::thread for bundles that were compiled with --threads. Nothing else in a
// bundle needs this header. It takes C++11, and -pthread where the C library wants that.
#ifndef GLOWBRIDGE_THREAD_POOL_HPP
#define GLOWBRIDGE_THREAD_POOL_HPP

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#if defined(__unix__) || defined(__APPLE__)
#include <unistd.h>
#endif

#include "workers.h"

namespace glowbridge {

// Each thread first takes the same indices in every call, so that its data stays in its core's
// cache. It then takes any that the others have not started, so a call never waits for a thread that
// is asleep or has no core. Only the constructor allocates or throws.
class ThreadPool {
 public:
  // The calling thread counts as one of `threads`. When the others run out of work, they spin for
  // `spin` and then sleep.
  explicit ThreadPool(int threads, std::chrono::microseconds spin = std::chrono::milliseconds(2))
      : ThreadPool(spin, static_cast<size_t>(threads > 1 ? threads : 1)) {
    for (int own = 1; own < threads; ++own) crew_->threads.emplace_back([this, own] { serve(own); });
  }

  ~ThreadPool() {
    if (process() != process_) {
      static_cast<void>(crew_.release());  // A forked child can neither wake nor join the threads.
      return;
    }
    is_stopping_.store(true);
    announce();
    for (std::thread &thread : crew_->threads) thread.join();
  }

  ThreadPool(const ThreadPool &) = delete;
  ThreadPool &operator=(const ThreadPool &) = delete;

  // Returns what to lend to a model. Several may share it: while the pool works for one call, the
  // others run on their own threads.
  const glowbridge_workers *workers() const { return &workers_; }

 private:
  using Task = void (*)(void *data, int index);
  using Clock = std::chrono::steady_clock;

  // The indices from `end - waiting` to `end` have not been started.
  struct Queue {
    std::atomic<int> waiting{0};
    int end = 0;
    char padding[120];  // Each queue has its own cache line.
  };

  struct Crew {
    std::vector<std::thread> threads;
    std::mutex mutex;
    std::condition_variable wake;
  };

  // Once this has run, the destructor joins the threads even if starting one of them throws.
  ThreadPool(std::chrono::microseconds spin, size_t threads) : spin_(spin), queues_(threads) {}

  static long process() {
#if defined(__unix__) || defined(__APPLE__)
    return getpid();
#else
    return 0;
#endif
  }

  static void parallel_for(void *context, int count, Task task, void *data) {
    ThreadPool &pool = *static_cast<ThreadPool *>(context);
    if (pool.is_busy_.exchange(true, std::memory_order_acquire)) {
      for (int index = 0; index < count; ++index) task(data, index);
      return;
    }
    pool.run(count, task, data);
    pool.is_busy_.store(false, std::memory_order_release);
  }

  void run(int count, Task task, void *data) {
    task_ = task;
    data_ = data;
    unfinished_.store(count, std::memory_order_relaxed);
    const int threads = static_cast<int>(queues_.size());
    for (int own = 0, first = 0; own < threads; ++own) {
      Queue &queue = queues_[static_cast<size_t>(own)];
      const int share = count / threads + (own < count % threads);
      queue.end = first += share;
      queue.waiting.store(share, std::memory_order_release);
    }
    announce();
    run_queues(0);
    const auto is_done = [this] { return unfinished_.load(std::memory_order_acquire) == 0; };
    while (!spin_until(is_done)) std::this_thread::yield();
  }

  void announce() {
    calls_.fetch_add(1);
    if (sleepers_.load() == 0 || process() != process_) return;
    std::lock_guard<std::mutex> lock(crew_->mutex);
    crew_->wake.notify_all();
  }

  // A call's fields are read only after one of its tasks is claimed, and the call can't end before
  // that task does. So a thread that comes late can't mix up two calls.
  void run_queues(int own) {
    for (size_t turn = 0; turn < queues_.size(); ++turn) {
      Queue &queue = queues_[(static_cast<size_t>(own) + turn) % queues_.size()];
      for (int left = queue.waiting.load(std::memory_order_relaxed); left > 0;) {
        if (!queue.waiting.compare_exchange_weak(left, left - 1, std::memory_order_acquire)) continue;
        task_(data_, queue.end - left--);
        unfinished_.fetch_sub(1, std::memory_order_release);
      }
    }
  }

  void serve(int own) {
    for (unsigned seen = 0; !is_stopping_.load();) {
      seen = next_call(seen);
      run_queues(own);
    }
  }

  // Waits until the number of calls differs from `seen`, and returns it. Only the time on a core
  // counts as spinning: a thread that shares its caller's core must stay awake to be given another.
  unsigned next_call(unsigned seen) {
    const auto has_call = [&] { return calls_.load() != seen; };
    for (Clock::duration spun{}; spun < spin_; std::this_thread::yield()) {
      const Clock::time_point start = Clock::now();
      if (spin_until(has_call)) return calls_.load();
      spun += Clock::now() - start;
    }
    std::unique_lock<std::mutex> lock(crew_->mutex);
    sleepers_.fetch_add(1);
    crew_->wake.wait(lock, has_call);
    sleepers_.fetch_sub(1);
    return calls_.load();
  }

  // Spins for some microseconds, and returns whether the condition came true.
  template <class Condition>
  static bool spin_until(Condition holds) {
    for (int spins = 0; spins < 2048; ++spins) {
      if (holds()) return true;
#if defined(__GNUC__) && defined(__SSE2__)
      __builtin_ia32_pause();
#elif defined(__GNUC__) && defined(__aarch64__)
      __asm__ volatile("yield");
#endif
    }
    return false;
  }

  const glowbridge_workers workers_{parallel_for, this};
  const std::chrono::microseconds spin_;
  std::vector<Queue> queues_;
  Task task_ = nullptr;
  void *data_ = nullptr;
  std::atomic<unsigned> calls_{0};
  std::atomic<int> unfinished_{0}, sleepers_{0};
  std::atomic<bool> is_busy_{false}, is_stopping_{false};
  std::unique_ptr<Crew> crew_{new Crew};
  const long process_ = process();
};

}  // namespace glowbridge

#endif  // GLOWBRIDGE_THREAD_POOL_HPP
