// Branches and loops. Like the layers inside them, they return 0 or the status that ends the run.
#pragma once

#include "vector.hpp"

namespace gb {
namespace {

// Generated functions, to be run in order.
template <auto... kParts>
struct Block {
  uint8_t *weights, *io, *work;

  GB_INLINE int operator()() const {
    int status = 0;
    static_cast<void>((... && ((status = kParts(weights, io, work)) == 0)));
    return status;
  }
};

template <class Then, class Otherwise>
GB_INLINE int branch(const bool* condition, Then then, Otherwise otherwise) {
  return *condition ? then() : otherwise();
}

// The body can read `counter`, and can end the loop early by clearing `proceed`.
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
