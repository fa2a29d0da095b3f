// Helpers for a text bundle's command-line program and its Python module. Unlike the loader, these
// may use the heap and the C++ standard library.
#ifndef GLOWBRIDGE_TEXT_HOSTED_HPP
#define GLOWBRIDGE_TEXT_HOSTED_HPP

#include <memory>
#include <new>
#include <string>

#include "interface.h"

namespace glowbridge::text {

// A workspace on the heap. If allocation fails it is empty, and the loader reports it as too small.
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

inline std::string describe_truncation(size_t dropped) {
  return "the text was truncated: " + std::to_string(dropped) +
         " of its tokens don't fit the model";
}

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_HOSTED_HPP
