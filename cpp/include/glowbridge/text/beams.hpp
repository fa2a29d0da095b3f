// Beam search. Each round keeps the likeliest one-token extensions of the open sequences, and
// closes those that end in the stop token or reach the length limit. The result is the closed
// sequence with the highest log probability / length ^ penalty, where the length includes the stop
// token.
#ifndef GLOWBRIDGE_TEXT_BEAMS_HPP
#define GLOWBRIDGE_TEXT_BEAMS_HPP

#include "arena.hpp"
#include "sampling.hpp"

namespace glowbridge::text {

// generate.hpp describes `Sequence`. All beams share one model, whose state is saved and restored.
template <class Sequence>
class BeamSearch {
 public:
  // Returns the bytes needed for two sets of beams and the best sequence.
  static size_t workspace_size(const glowbridge_decoding &decoding) {
    const size_t tokens = capped_product(decoding.max_tokens, sizeof(int32_t));
    const size_t beam = capped_sum(tokens, Sequence::kSavedSize + sizeof(Extension));
    const size_t beams = capped_product(capped_product(beam, decoding.beams), 2);
    return capped_sum(capped_sum(beams, tokens), 8 * Arena::kAlignment);
  }

  // `arena` must hold at least `workspace_size(decoding)` bytes.
  BeamSearch(Sequence &sequence, const glowbridge_decoding &decoding, Arena arena)
      : sequence_(sequence),
        decoding_(decoding),
        open_(take_beams(arena)),
        next_(take_beams(arena)),
        best_(arena.take<int32_t>(decoding.max_tokens)) {}

  // Searches, and then calls `out(token)` on each token of the best sequence. Returns 0, or the
  // first error code.
  template <class Out>
  int run(Out &out) {
    open_.count = 1;
    open_.last[0] = {0, 0, 0};
    for (size_t length = 0; length < decoding_.max_tokens && can_improve(length); ++length) {
      next_.count = 0;
      for (size_t beam = 0; beam < open_.count; ++beam) {
        if (const int status = extend(beam, length)) return status;
      }
      keep_extensions(length + 1);
    }
    for (size_t place = 0; place < best_length_; ++place) {
      if (const int status = out(best_[place])) return status;
    }
    return 0;
  }

 private:
  struct Extension {
    float log_probability;  // of the whole sequence
    int32_t token;
    size_t parent;
  };

  // A set of beams, sorted with the likeliest first. A beam's saved state is from before its last
  // token.
  struct Beams {
    Extension *last;
    int32_t *tokens;
    uint8_t *states;
    size_t count;
  };

  Beams take_beams(Arena &arena) const {
    const size_t beams = decoding_.beams;
    return {arena.take<Extension>(beams), arena.take<int32_t>(beams * decoding_.max_tokens),
            arena.take<uint8_t>(beams * Sequence::kSavedSize), 0};
  }

  int32_t *tokens(const Beams &beams, size_t beam) const {
    return beams.tokens + beam * decoding_.max_tokens;
  }
  static uint8_t *state(const Beams &beams, size_t beam) {
    return beams.states + beam * Sequence::kSavedSize;
  }

  float penalized(float log_probability, size_t length) const {
    return log_probability /
           exponential(decoding_.length_penalty * logarithm(static_cast<float>(length)));
  }

  // Returns whether an open beam could still win. A log probability can only fall, so the most
  // favourable length gives an upper bound on its score.
  bool can_improve(size_t length) const {
    const size_t bound = decoding_.length_penalty > 0 ? decoding_.max_tokens : length + 1;
    return open_.count != 0 &&
           (!closed_any_ || penalized(open_.last[0].log_probability, bound) > best_score_);
  }

  // Runs the model on one beam, and offers every next token as a candidate.
  int extend(size_t beam, size_t length) {
    if (length != 0) {
      sequence_.restore(state(open_, beam));
      if (const int status = sequence_.append(open_.last[beam].token)) return status;
    }
    Scores scores;
    if (const int status = sequence_.predict(scores)) return status;
    sequence_.save(state(open_, beam));
    const Softmax weights(scores, 1);
    const float base = open_.last[beam].log_probability - logarithm(weights.sum());
    for (int32_t token = 0; token < scores.size; ++token)
      offer({base + weights.logarithm_of(token), token, beam});
    return 0;
  }

  // Inserts a candidate into the sorted `next_`, if it is among the likeliest.
  void offer(Extension extension) {
    size_t place = next_.count;
    if (next_.count < decoding_.beams) ++next_.count;
    for (; place > 0 && extension.log_probability > next_.last[place - 1].log_probability;
         --place) {
      if (place < next_.count) next_.last[place] = next_.last[place - 1];
    }
    if (place < next_.count) next_.last[place] = extension;
  }

  // Closes the candidates that are finished, and makes the others the open beams.
  void keep_extensions(size_t length) {
    size_t kept = 0;
    for (size_t index = 0; index < next_.count; ++index) {
      const Extension extension = next_.last[index];
      const bool stops = Sequence::stops_at(extension.token, decoding_.stop_token);
      if (!stops && length < decoding_.max_tokens) {
        copy_tokens(extension, length, tokens(next_, kept));
        __builtin_memcpy(state(next_, kept), state(open_, extension.parent), Sequence::kSavedSize);
        next_.last[kept++] = extension;
      } else if (const float score = penalized(extension.log_probability, length);
                 !closed_any_ || score > best_score_) {
        copy_tokens(extension, length, best_);
        best_length_ = stops ? length - 1 : length;
        best_score_ = score;
        closed_any_ = true;
      }
    }
    const Beams spent = open_;
    open_ = next_;
    open_.count = kept;
    next_ = spent;
  }

  void copy_tokens(Extension extension, size_t length, int32_t *into) const {
    __builtin_memcpy(into, tokens(open_, extension.parent), (length - 1) * sizeof(int32_t));
    into[length - 1] = extension.token;
  }

  Sequence &sequence_;
  const glowbridge_decoding &decoding_;
  Beams open_, next_;
  int32_t *best_;
  size_t best_length_ = 0;
  float best_score_ = 0;
  bool closed_any_ = false;
};

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_BEAMS_HPP
