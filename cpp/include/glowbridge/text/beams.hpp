// Beam search, as Hugging Face transformers does it. Each round ranks the one-token extensions of
// the open sequences. Of the N likeliest, it closes those that end the text or reach the limit, and
// the likeliest of the rest stay open. The result is the closed sequence with the highest
// log probability / length ^ penalty, where the length counts the new tokens and the end token.
//
// The sequences form a tree, and all share the model's one key-value cache. A node keeps its own
// token's entries. To go from one beam to another, only the entries after their last common node
// are copied back. Any other state is saved whole for each beam.
#ifndef GLOWBRIDGE_TEXT_BEAMS_HPP
#define GLOWBRIDGE_TEXT_BEAMS_HPP

#include "sequence.hpp"

namespace glowbridge::text {

template <class Network>
class BeamSearch {
 public:
  static size_t workspace_size(const glowbridge_decoding &decoding) {
    const size_t level = capped_sum(
        capped_product(decoding.beams, sizeof(Node) + Network::kEntrySize), sizeof(uint32_t));
    const size_t tree = capped_product(level, Sequence<Network>::most_new_tokens(decoding));
    const size_t beam =
        2 * kSavedSize + sizeof(float) + (kCandidatesPerBeam + 1) * sizeof(Candidate);
    return capped_sum(capped_sum(tree, capped_product(beam, decoding.beams)),
                      8 * Arena::kAlignment);
  }

  // `arena` must hold at least `workspace_size` bytes.
  BeamSearch(Sequence<Network> &sequence, const LogitsProcessor &processor, Arena arena)
      : sequence_(sequence),
        decoding_(sequence.decoding()),
        processor_(processor),
        beams_(decoding_.beams),
        prompt_(sequence.size()),
        depth_(Sequence<Network>::most_new_tokens(decoding_)),
        nodes_(arena.take<Node>(depth_ * beams_)),
        entries_(arena.take<uint8_t>(depth_ * beams_ * Network::kEntrySize)),
        path_(arena.take<uint32_t>(depth_)),
        states_(arena.take<uint8_t>(2 * beams_ * kSavedSize)),
        open_(arena.take<float>(beams_)),
        closed_(arena.take<Candidate>(beams_), beams_),
        candidates_(arena.take<Candidate>(beams_ * kCandidatesPerBeam),
                    beams_ * (decoding_.refill_beams ? kCandidatesPerBeam : 1)) {}

  // Searches, and then calls `out(token)` on each token of the best sequence. Returns 0, or the
  // first error code.
  template <class Out>
  int run(Out &out) {
    open_[0] = 0;
    for (size_t length = 0; length < processor_.limit() && !is_done(length); ++length) {
      candidates_.clear();
      for (uint32_t beam = 0; beam < open_count_; ++beam) {
        if (const int status = extend(beam, length)) return status;
      }
      keep_candidates(length + 1);
    }
    return closed_.size() == 0 ? 0 : write_best(out);
  }

 private:
  struct Node {
    int32_t token;
    uint32_t parent;  // a beam of the round before
  };

  struct Candidate {
    float score;  // the whole sequence's log probability, which is penalized once it is closed
    Node node;
  };
  using Candidates = Ranking<Candidate, &Candidate::score>;

  static constexpr size_t kSavedSize = Sequence<Network>::kSavedSize;
  // With so many, one candidate for each beam is sure not to end the text.
  static constexpr size_t kCandidatesPerBeam = Network::kRules.end_tokens.size + 2;

  // These give the last node, its entries and the state of a beam that has `length` new tokens.
  Node &node(size_t length, size_t beam) const { return nodes_[(length - 1) * beams_ + beam]; }
  uint8_t *entry(size_t length, size_t beam) const {
    return entries_ + ((length - 1) * beams_ + beam) * Network::kEntrySize;
  }
  uint8_t *state(size_t length, size_t beam) const {
    return states_ + (length % 2 * beams_ + beam) * kSavedSize;
  }

  float penalized(float log_probability, size_t length) const {
    return log_probability /
           exponential(decoding_.length_penalty * logarithm(static_cast<float>(length)));
  }

  bool is_done(size_t length) const {
    if (open_count_ == 0) return true;
    if (decoding_.early_stopping == GLOWBRIDGE_EARLY_STOPPING_NEVER) {
      // A log probability can only fall, so the most favourable length bounds a beam's score.
      const size_t best_length = decoding_.length_penalty > 0 ? processor_.limit() : length + 1;
      return closed_.size() != 0 && !(penalized(open_[0], best_length) > closed_[0].score);
    }
    return closed_.size() == beams_ &&
           (decoding_.early_stopping == GLOWBRIDGE_EARLY_STOPPING_TRUE ||
            !(penalized(open_[0], length) > closed_[beams_ - 1].score));
  }

  // Runs the model on one beam, and offers every next token as a candidate.
  int extend(uint32_t beam, size_t length) {
    if (length != 0) {
      go_to(length - 1, node(length, beam).parent);
      if (const int status = sequence_.append(node(length, beam).token)) return status;
    }
    Logits logits;
    if (const int status = sequence_.predict(logits)) return status;
    sequence_.save(state(length, beam));
    if (length != 0) {
      sequence_.save_entry(entry(length, beam));
      path_[length - 1] = beam;
    }
    logits.log_softmax();
    processor_(logits, sequence_.history());
    if (Network::kRules.renormalizes) logits.log_softmax();
    const float so_far = open_[beam];
    float floor = candidates_.floor();
    logits.for_each([&](float score) { return so_far + score > floor; },
                    [&](int32_t token) {
                      candidates_.offer({so_far + logits[token], {token, beam}});
                      floor = candidates_.floor();
                      return true;
                    });
    return 0;
  }

  // Makes the sequence that of an earlier beam. `path_` has the nodes that the cache holds.
  void go_to(size_t length, uint32_t beam) {
    sequence_.restore(state(length, beam), prompt_ + length);
    for (size_t at = length; at > 0 && path_[at - 1] != beam; beam = node(at--, beam).parent) {
      sequence_.replace(length - at, node(at, beam).token, entry(at, beam));
      path_[at - 1] = beam;
    }
  }

  // Closes the candidates that are finished, and makes the others the open beams.
  void keep_candidates(size_t length) {
    open_count_ = 0;
    for (size_t rank = 0; rank < candidates_.size() && open_count_ < beams_; ++rank) {
      const Candidate &candidate = candidates_[rank];
      if (length < processor_.limit() && !processor_.end_tokens().contains(candidate.node.token)) {
        open_[open_count_] = candidate.score;
        node(length, open_count_++) = candidate.node;
      } else if (rank < beams_) {
        const size_t place = closed_.offer({penalized(candidate.score, length), candidate.node});
        if (place == 0) best_length_ = length;
      }
    }
  }

  template <class Out>
  int write_best(Out &out) {
    const Node last = closed_[0].node;
    uint32_t beam = last.parent;
    for (size_t at = best_length_ - 1; at > 0; beam = node(at--, beam).parent) path_[at - 1] = beam;
    for (size_t at = 1; at < best_length_; ++at) {
      if (const int status = out(node(at, path_[at - 1]).token)) return status;
    }
    return processor_.end_tokens().contains(last.token) ? 0 : out(last.token);
  }

  Sequence<Network> &sequence_;
  const glowbridge_decoding &decoding_;
  const LogitsProcessor &processor_;
  const size_t beams_, prompt_, depth_;
  Node *nodes_;
  uint8_t *entries_;
  uint32_t *path_;
  uint8_t *states_;
  float *open_;  // the open beams' log probabilities, the highest first
  size_t open_count_ = 1;
  Candidates closed_, candidates_;
  size_t best_length_ = 0;
};

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_BEAMS_HPP
