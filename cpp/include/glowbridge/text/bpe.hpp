// Byte-pair encoding (BPE). It repeatedly merges the adjacent pair with the lowest rank, the
// leftmost on a tie, until no merge applies. A word of n characters takes n pieces of workspace and
// O(n log n) time.
#ifndef GLOWBRIDGE_TEXT_BPE_HPP
#define GLOWBRIDGE_TEXT_BPE_HPP

#include "stream.hpp"

namespace glowbridge::text {

// One token of the word that is being merged. The pieces form a linked list, and their `winner`
// fields form a tournament tree that finds the lowest rank.
struct Piece {
  uint32_t id;
  uint32_t rank;            // of the merge with the next piece, or kNone
  uint32_t previous, next;  // kNone at the ends
  uint32_t winner;          // the best piece under this node of the tree; the root is node 1
};

// Returns the workspace for a word of `bytes` bytes, plus a space that a stage may put before it.
constexpr size_t pieces_workspace_size(size_t bytes, size_t pieces_per_byte) {
  const size_t size = capped_product(capped_sum(bytes, 1), pieces_per_byte * sizeof(Piece));
  return size == 0 ? 0 : capped_sum(size, Arena::kAlignment);
}

// The BPE model. Template parameters:
//
//   kVocabulary   maps single characters, and with kWholeWords all tokens, to ids
//   kMerges       rows of left id, right id, rank and merged id
//   kUnknown      the id for a character that isn't in the vocabulary, or kNone to drop it
//   kFuseUnknown  whether consecutive unknown characters make one token (fuse_unk)
//   kWholeWords   whether a word is looked up whole before any merging (ignore_merges)
template <const Lexicon &kVocabulary, const auto &kMerges, uint32_t kUnknown, bool kFuseUnknown,
          bool kWholeWords>
class BytePairs {
 public:
  explicit BytePairs(Arena arena)
      : capacity_(static_cast<uint32_t>(arena.room<Piece>() < INT32_MAX ? arena.room<Piece>()
                                                                        : INT32_MAX)),
        pieces_(arena.take<Piece>(capacity_)) {}

  void add(uint32_t character) {
    if (kWholeWords) word_.add(character);
    Prefix alone(kVocabulary);
    alone.add(character);
    const bool known = alone.value() != kNone;
    const bool dropped = !known && (kUnknown == kNone || (kFuseUnknown && after_unknown_));
    after_unknown_ = !known;
    if (dropped) return;
    overflowed_ = size_ == capacity_;
    if (!overflowed_) pieces_[size_++].id = known ? alone.value() : kUnknown;
  }

  void finish(Tokens &tokens) {
    if (overflowed_) {
      tokens.fail(GLOWBRIDGE_WORKSPACE_TOO_SMALL);
    } else if (!word_.empty() && word_.value() != kNone) {
      tokens.put(word_.value());
    } else if (size_ != 0) {
      merge_all();
      for (uint32_t place = 0; place != kNone; place = pieces_[place].next)
        tokens.put(pieces_[place].id);
    }
    size_ = 0;
    after_unknown_ = false;
    word_ = Prefix(kVocabulary);
  }

 private:
  void merge_all() {
    for (uint32_t place = 0; place < size_; ++place) {
      pieces_[place].previous = place == 0 ? kNone : place - 1;
      pieces_[place].next = place + 1 == size_ ? kNone : place + 1;
      pieces_[place].rank = rank_at(place);
    }
    for (uint32_t node = size_ - 1; node > 0; --node) update_winner(node);
    while (pieces_[winner(1)].rank != kNone) merge(winner(1));
  }

  void merge(uint32_t place) {
    Piece &left = pieces_[place];
    const uint32_t absorbed = left.next;
    left.id = kMerges.find(left.id, pieces_[absorbed].id)[1];
    left.next = pieces_[absorbed].next;
    if (left.next != kNone) pieces_[left.next].previous = place;
    set_rank(absorbed, kNone);
    set_rank(place, rank_at(place));
    if (left.previous != kNone) set_rank(left.previous, rank_at(left.previous));
  }

  uint32_t rank_at(uint32_t place) const {
    const Piece &left = pieces_[place];
    const auto *found = left.next == kNone ? nullptr : kMerges.find(left.id, pieces_[left.next].id);
    return found ? found[0] : kNone;
  }

  void set_rank(uint32_t place, uint32_t rank) {
    pieces_[place].rank = rank;
    for (uint32_t node = (size_ + place) / 2; node > 0; node /= 2) update_winner(node);
  }

  // Returns the best piece under `node`. The nodes from size_ on are leaves: the pieces themselves.
  uint32_t winner(uint32_t node) const {
    return node >= size_ ? node - size_ : pieces_[node].winner;
  }

  // Recomputes the winner of `node` from its two children.
  void update_winner(uint32_t node) {
    const uint32_t a = winner(2 * node), b = winner(2 * node + 1);
    const bool first =
        pieces_[a].rank == pieces_[b].rank ? a < b : pieces_[a].rank < pieces_[b].rank;
    pieces_[node].winner = first ? a : b;
  }

  uint32_t capacity_, size_ = 0;
  Piece *pieces_;
  Prefix word_{kVocabulary};
  bool after_unknown_ = false, overflowed_ = false;
};

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_BPE_HPP
