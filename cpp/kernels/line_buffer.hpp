// A line buffer holds the few rows of a tensor that a loop over rows still needs.
#pragma once

#include "shape.hpp"

namespace gb {
namespace {

// Moves `bytes` bytes from `kept` down to `start`. The two ranges may overlap. `Word` is uint32_t if
// both addresses and the count are multiples of 4, and otherwise uint8_t.
template <class Word>
GB_KERNEL void slide_rows(void* start, const void* kept, int bytes) {
  constexpr int kBlock = 4;
  Word* to = static_cast<Word*>(start);
  const Word* from = static_cast<const Word*>(kept);
  const unsigned count = static_cast<unsigned>(bytes) / sizeof(Word);
  const auto move = [&](auto words) GB_INLINED {
    Word block[words.value];
    GB_UNROLL
    for (int i = 0; i < words.value; ++i) GB_COPY_BYTES(block + i, from + i, sizeof(Word));
    GB_UNROLL
    for (int i = 0; i < words.value; ++i) GB_COPY_BYTES(to + i, block + i, sizeof(Word));
    to += words.value, from += words.value;
  };
  GB_NO_UNROLL
  for (unsigned left = count / (2 * kBlock); left; --left) {
    move(Constant<kBlock>{});
    move(Constant<kBlock>{});
  }
  GB_NO_UNROLL
  for (unsigned left = count % (2 * kBlock); left; --left) move(Constant<1>{});
}

}  // namespace
}  // namespace gb
