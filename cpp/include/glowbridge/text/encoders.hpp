// Runs a model on a whole text, or a pair of texts, in one call. Beside the members that feed.hpp
// lists, its `Network` has:
//
//   kFewest                    the fewest tokens that it takes without padding
//   write_type_id(slot, id)    fills one slot of the inputs that tell a pair's texts apart
//   run(length)                runs the model on that many tokens
#ifndef GLOWBRIDGE_TEXT_ENCODERS_HPP
#define GLOWBRIDGE_TEXT_ENCODERS_HPP

#include "feed.hpp"
#include "pairs.hpp"

namespace glowbridge::text {

// Calls `visit(slot, token)` on each token that the model takes, with its place in the tensors.
// Sets `length` to their number, and `dropped` to the number cut off. Returns 0 or an error code,
// which is found before the first call.
template <class Network, class Visit>
int for_each_slot(const Format &format, const Texts &texts, Arena arena, size_t &length,
                  size_t &dropped, Visit visit) {
  const Truncation truncation{Network::kLength, Network::kTruncation};
  length = 0;
  const auto count = [&](const Token &) { return ++length, 0; };
  if (const int status = for_each_token(format, texts, truncation, arena, dropped, count))
    return status;
  if (length == 0) return GLOWBRIDGE_EMPTY_TEXT;
  if (length < Network::kFewest) return GLOWBRIDGE_TEXT_TOO_SHORT;
  size_t slot = Network::kPadding == Side::kLeft ? Network::kLength - length : 0;
  return for_each_token(format, texts, truncation, arena, dropped,
                        [&](const Token &token) { return visit(slot++, token), 0; });
}

// Runs the model at the texts' true length, or padded or truncated as the network says.
template <class Network>
int run_texts(Network &network, const Format &format, Texts texts, Arena arena, size_t &dropped) {
  texts.offsets = false;
  size_t length = 0, position = 0;
  const auto write = [&](size_t slot, const Token &token) {
    if (position == 0) reset_network(network);
    network.write(slot, token.id, position++, true);
    network.write_type_id(slot, token.type_id);
  };
  const int status = for_each_slot<Network>(format, texts, arena, length, dropped, write);
  return status != 0 ? status : network.run(length);
}

// After `run_texts`, gives each token but the special ones the label with the highest logit.
// `logits` has a row of `labels` for each slot.
template <class Network>
int collect_tags(const Format &format, const Texts &texts, Arena arena, const float *logits,
                 uint32_t labels, glowbridge_tag *tags, size_t capacity, size_t &count) {
  size_t length = 0, dropped = 0;
  const auto tag = [&](size_t slot, const Token &token) {
    if (token.special || ++count > capacity) return;
    const float *const row = logits + slot * labels;
    uint32_t best = 0;
    for (uint32_t label = 1; label < labels; ++label)
      if (row[label] > row[best]) best = label;
    tags[count - 1] = {best, static_cast<uint32_t>(token.start), static_cast<uint32_t>(token.end)};
  };
  const int status = for_each_slot<Network>(format, texts, arena, length, dropped, tag);
  return status == 0 && count > capacity ? GLOWBRIDGE_OUTPUT_TOO_SMALL : status;
}

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_ENCODERS_HPP
