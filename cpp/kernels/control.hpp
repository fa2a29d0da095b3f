// Control flow for ONNX's If and Loop. The bodies are generated functions. Like those functions,
// `branch` and `loop` return 0, or the error status that ends the run.
#pragma once

#include "vector.hpp"

namespace gb {
namespace {

// Runs generated functions in order, and stops at the first that returns an error.
template <auto... kParts, class... Arguments>
GB_INLINE int run_parts(Arguments... arguments) {
  int status = 0;
  static_cast<void>((... && ((status = kParts(arguments...)) == 0)));
  return status;
}

template <class Then, class Otherwise>
GB_INLINE int branch(const bool* condition, Then then, Otherwise otherwise) {
  return *condition ? then() : otherwise();
}

// Calls a function of the user's. The functor holds its pointers.
template <class Function>
GB_INLINE void call_function(Function function) {
  function();
}

// Runs `body` at most `trips` times. The body can read `counter`, and can end the loop early by
// clearing `proceed`.
template <class Body>
GB_INLINE int loop(int32_t trips, int64_t* counter, const bool* proceed, Body body) {
  GB_NO_UNROLL
  for (int32_t trip = 0; trip < trips; ++trip) {
    if (!*proceed) break;
    *counter = trip;
    if (const int status = body()) return status;
  }
  return 0;
}

}  // namespace
}  // namespace gb
