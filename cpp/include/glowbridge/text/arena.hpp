// A bump allocator over the workspace that the caller provides, so that text code needs no heap.
#ifndef GLOWBRIDGE_TEXT_ARENA_HPP
#define GLOWBRIDGE_TEXT_ARENA_HPP

#include "interface.h"

namespace glowbridge::text {

// Nothing is freed. To use memory temporarily, pass the arena by value: the original can hand out
// again whatever its copy took.
class Arena {
 public:
  // Every allocation has this alignment, and so wastes fewer than this many bytes.
  static constexpr size_t kAlignment = 64;

  Arena(uint8_t *first, size_t size) : next_(first), left_(size) {
    skip(-reinterpret_cast<uintptr_t>(first) % kAlignment);
  }

  // Returns how many elements of type `T` still fit.
  template <class T>
  size_t room() const {
    return left_ / sizeof(T);
  }

  // Allocates `count` uninitialized elements. Returns null if they don't fit.
  template <class T>
  T *take(uint64_t count) {
    if (count > room<T>()) return nullptr;
    T *const part = static_cast<T *>(static_cast<void *>(next_));
    const size_t size = static_cast<size_t>(count) * sizeof(T);
    skip(size);
    skip(-size % kAlignment);
    return part;
  }

 private:
  void skip(size_t size) {
    if (size > left_) size = left_;
    next_ += size;
    left_ -= size;
  }

  uint8_t *next_;
  size_t left_;
};

// Saturating arithmetic on sizes, so that an impossible request never wraps to a small one.
constexpr size_t capped_sum(size_t a, size_t b) { return a > SIZE_MAX - b ? SIZE_MAX : a + b; }
constexpr size_t capped_product(size_t a, size_t b) {
  return b != 0 && a > SIZE_MAX / b ? SIZE_MAX : a * b;
}

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_ARENA_HPP
