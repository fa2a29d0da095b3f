// Text generation: greedy decoding, sampling, beam search and next-token prediction. It sees a
// model only as a `Sequence` of tokens (sequence.hpp), whatever state lies behind that.
#ifndef GLOWBRIDGE_TEXT_GENERATE_HPP
#define GLOWBRIDGE_TEXT_GENERATE_HPP

#include "beams.hpp"
#include "detokenize.hpp"

namespace glowbridge::text {

// Returns whether every setting is in range. Sampling and beams exclude each other.
inline bool is_valid(const glowbridge_decoding &decoding) {
  const auto within = [](float value, float low, float high) {
    return low <= value && value <= high;
  };
  return within(decoding.temperature, 0, __FLT_MAX__) && decoding.beams != 0 &&
         (decoding.temperature == 0 || decoding.beams == 1) && decoding.top_p > 0 &&
         decoding.top_p <= 1 && within(decoding.min_p, 0, 1) &&
         within(decoding.length_penalty, -4, 4) &&
         within(decoding.repetition_penalty, 0, __FLT_MAX__) &&
         decoding.early_stopping <= GLOWBRIDGE_EARLY_STOPPING_TRUE;
}

inline bool are_tokens(Ids ids, size_t vocabulary) {
  for (const int32_t id : ids) {
    if (static_cast<uint32_t>(id) >= vocabulary) return false;
  }
  return true;
}

// Returns the workspace that holds `size` bytes, whatever its alignment is.
constexpr size_t with_alignment(size_t size) {
  return size != 0 ? capped_sum(size, 2 * Arena::kAlignment) : 0;
}

// Returns the workspace that `generate` needs.
template <class Network>
size_t decoding_workspace_size(const glowbridge_decoding &decoding) {
  const size_t search = decoding.beams > 1 ? BeamSearch<Network>::workspace_size(decoding) : 0;
  const size_t scratch = LogitsProcessor::scratch_size(decoding, Network::kVocabulary);
  return capped_sum(with_alignment(search), with_alignment(scratch));
}

// Returns the workspace for a `Sequence` and then `generate`. Between the two, the caller may use
// `start_size` bytes of it to read a prompt of `prompt_size` bytes.
template <class Network>
size_t generation_workspace_size(const glowbridge_decoding &decoding, size_t prompt_size,
                                 size_t start_size) {
  const size_t history = Sequence<Network>::history_capacity(decoding, prompt_size);
  const size_t then = decoding_workspace_size<Network>(decoding);
  return capped_sum(with_alignment(capped_product(history, sizeof(int32_t))),
                    start_size > then ? start_size : then);
}

// Greedy decoding or sampling. Each token is written as soon as it is chosen.
template <class Network, class Out>
int decode_token_by_token(Sequence<Network> &sequence, const LogitsProcessor &processor, Out &out) {
  Random random(sequence.decoding().seed);
  for (size_t left = processor.limit(); left > 0; --left) {
    Logits logits;
    if (const int status = sequence.predict(logits)) return status;
    processor(logits, sequence.history());
    const int32_t token = choose(logits, sequence.decoding(), random);
    const bool are_all_banned = logits[token] == -kInfinity;
    if (are_all_banned || processor.end_tokens().contains(token)) break;
    if (const int status = out(token)) return status;
    if (const int status = left > 1 ? sequence.append(token) : 0) return status;
  }
  return 0;
}

// Continues `sequence`, which must hold at least one token. Calls `out(token)` on each new token,
// and then `out.finish()`. Returns 0 or an error code.
template <class Network, class Out>
int generate(Sequence<Network> &sequence, Arena arena, Out out) {
  const glowbridge_decoding &decoding = sequence.decoding();
  if (!is_valid(decoding)) return GLOWBRIDGE_INVALID_DECODING;
  if (!are_tokens({decoding.banned_tokens, decoding.banned_count}, Network::kVocabulary))
    return GLOWBRIDGE_UNKNOWN_TOKEN;
  const size_t scratch = LogitsProcessor::scratch_size(decoding, Network::kVocabulary);
  if (arena.room<uint8_t>() < scratch) return GLOWBRIDGE_WORKSPACE_TOO_SMALL;
  const LogitsProcessor processor(Network::kRules, decoding, sequence.size(),
                                  arena.take<uint8_t>(scratch));
  if (decoding.beams > 1 && arena.room<uint8_t>() < BeamSearch<Network>::workspace_size(decoding))
    return GLOWBRIDGE_WORKSPACE_TOO_SMALL;
  const int status = decoding.beams > 1 ? BeamSearch<Network>(sequence, processor, arena).run(out)
                                        : decode_token_by_token(sequence, processor, out);
  return status != 0 ? status : out.finish();
}

// Finds up to `capacity` of the likeliest tokens to follow `sequence`, apart from the banned ones.
template <class Network>
int next_tokens(Sequence<Network> &sequence, Ids banned, glowbridge_prediction *best,
                size_t capacity, size_t &count) {
  if (!are_tokens(banned, Network::kVocabulary)) return GLOWBRIDGE_UNKNOWN_TOKEN;
  Logits logits;
  if (const int status = sequence.predict(logits)) return status;
  logits.log_softmax();
  for (const int32_t token : banned) logits[token] = -kInfinity;
  // They are ranked by their logarithms, which tell even the least likely ones apart.
  Ranking<glowbridge_prediction, &glowbridge_prediction::probability> ranking(best, capacity);
  for (int32_t token = 0; token < logits.size; ++token) {
    if (logits[token] > -kInfinity) ranking.offer({token, logits[token]});
  }
  for (count = 0; count < ranking.size(); ++count)
    best[count].probability = exponential(best[count].probability);
  return 0;
}

// Calls `out(token)` on each of the ids, and then `out.finish()`.
template <class Out>
int decode(Ids ids, size_t vocabulary, Out out) {
  if (!are_tokens(ids, vocabulary)) return GLOWBRIDGE_UNKNOWN_TOKEN;
  for (const int32_t token : ids) {
    if (const int status = out(token)) return status;
  }
  return out.finish();
}

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_GENERATE_HPP
