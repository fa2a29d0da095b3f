// What a bundle's program and its Python module share. Unlike the loader, they have a heap.
#ifndef GLOWBRIDGE_TEXT_HOSTED_HPP
#define GLOWBRIDGE_TEXT_HOSTED_HPP

#include <memory>
#include <new>
#include <string>

#include "interface.h"

namespace glowbridge::text {

// Empty if the memory can't be had, which the loader then reports.
class Workspace {
 public:
  explicit Workspace(size_t size)
      : bytes_(size <= PTRDIFF_MAX ? new (std::nothrow) uint8_t[size] : nullptr),
        size_(bytes_ ? size : 0) {}

  uint8_t *data() { return bytes_.get(); }
  size_t size() const { return size_; }

 private:
  std::unique_ptr<uint8_t[]> bytes_;
  size_t size_;
};

// Asking for top-k or top-p is asking to sample.
inline float implied_temperature(const glowbridge_decoding &decoding) {
  return decoding.top_k != 0 || decoding.top_p != 1 ? 1.0f : 0.0f;
}

inline std::string describe_truncation(size_t dropped) {
  return "the text was truncated: " + std::to_string(dropped) +
         " of its tokens don't fit the model";
}

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_HOSTED_HPP
