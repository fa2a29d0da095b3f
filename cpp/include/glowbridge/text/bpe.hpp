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

// Returns the workspace for the ids of a word of `bytes` bytes. The sources of older bundles call
// this, and a translator builds its encoder's sources against these headers.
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
//   kBytes        the tokens that spell an unknown character, if the model has byte fallback
//   kPrefix       marks each character but a word's first (continuing_subword_prefix)
//   kSuffix       marks a word's last character (end_of_word_suffix)
template <const Lexicon &kVocabulary, const auto &kMerges, uint32_t kUnknown, bool kFuseUnknown,
          bool kWholeWords, const ByteFallback &kBytes = kNoByteFallback,
          const uint32_t *kPrefix = kNoText, const uint32_t *kSuffix = kNoText>
class BytePairs {
  // As in the library, a token's offsets follow from the lengths of the pieces before it. Entry i
  // describes both the word's character i and its piece i before merging.
  struct Place {
    Origin origin;
    uint32_t character_end, piece_end;  // in bytes of the word
  };

 public:
  static constexpr size_t kSlotSize = sizeof(Piece) + sizeof(Place);

  void use(Arena arena, const Tokens &tokens) {
    const bool offsets = tokens.wants_offsets();
    const size_t room = arena.room<uint8_t>() / (offsets ? kSlotSize : sizeof(Piece));
    capacity_ = static_cast<uint32_t>(room < kMostPieces ? room : kMostPieces);
    void *const slots = arena.take<uint8_t>(0);
    pieces_ = static_cast<Piece *>(slots);
    if (offsets) places_ = static_cast<Place *>(static_cast<void *>(pieces_ + capacity_));
  }

  void add(Symbol symbol) {
    if (kWholeWords) word_.add(symbol.code);
    if (characters_ != 0) look_up_last(kNoText);
    origin_ = characters_ == 0 ? symbol.origin : origin_.through(symbol.origin);
    last_ = symbol.code;
    if (places_ != nullptr && has_room(characters_)) {
      const uint32_t start = characters_ == 0 ? 0 : places_[characters_ - 1].character_end;
      places_[characters_].origin = symbol.origin;
      places_[characters_].character_end = start + last_size();
    }
    ++characters_;
  }

  void finish(Tokens &tokens) {
    if (characters_ == 0) return;
    look_up_last(kSuffix);
    push_unknown();
    if (overflowed_) {
      tokens.fail(GLOWBRIDGE_WORKSPACE_TOO_SMALL);
    } else if (kWholeWords && word_.value() != kNone) {
      tokens.put(word_.value(), origin_);
    } else if (size_ != 0) {
      merge_all();
      for (uint32_t place = 0; place != kNone; place = pieces_[place].next)
        tokens.put(pieces_[place].id, origin_of(place));
    }
    characters_ = size_ = 0;
    word_ = Prefix(kVocabulary);
  }

 private:
  static constexpr size_t kMostPieces = INT32_MAX / 4;

  uint32_t last_size() const { return static_cast<uint32_t>(to_utf8(last_).size); }

  bool has_room(size_t used) {
    if (used >= capacity_) overflowed_ = true;
    return !overflowed_;
  }

  // Turns the last character into pieces, now that it is known whether it ends the word.
  void look_up_last(const uint32_t *suffix) {
    Prefix alone(kVocabulary);
    if (characters_ > 1) alone.add_all(kPrefix);
    alone.add(last_);
    alone.add_all(suffix);
    if (alone.value() != kNone) {
      push_unknown();
      push(alone.value(), last_size());
    } else if (kBytes.spells(last_)) {
      for (const uint8_t byte : to_utf8(last_)) push(kBytes.ids[byte], 1);
    } else if (kUnknown != kNone) {
      if (!kFuseUnknown) push_unknown();
      unknown_bytes_ += last_size();
    }
  }

  void push_unknown() {
    if (unknown_bytes_ != 0) push(kUnknown, unknown_bytes_);
    unknown_bytes_ = 0;
  }

  void push(uint32_t id, uint32_t bytes) {
    if (!has_room(size_)) return;
    if (places_ != nullptr) places_[size_].piece_end = piece_start(size_) + bytes;
    pieces_[size_++].id = id;
  }

  uint32_t piece_start(uint32_t place) const {
    return place == 0 ? 0 : places_[place - 1].piece_end;
  }

  Origin origin_of(uint32_t place) const {
    if (places_ == nullptr) return {};
    const auto origin_at = [&](uint32_t byte) {
      const auto before = [&](size_t index) { return places_[index].character_end <= byte; };
      return places_[bisect(0, characters_ - 1, before)].origin;
    };
    const uint32_t next = pieces_[place].next == kNone ? size_ : pieces_[place].next;
    return origin_at(piece_start(place)).through(origin_at(piece_start(next) - 1));
  }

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

  uint32_t capacity_ = 0, size_ = 0;
  Piece *pieces_ = nullptr;
  Place *places_ = nullptr;  // null if no offsets are wanted
  size_t characters_ = 0;
  uint32_t last_ = 0;           // the last character, which has not been looked up yet
  uint32_t unknown_bytes_ = 0;  // the length of an unknown token that may still grow
  Origin origin_{};
  Prefix word_{kVocabulary};
  bool overflowed_ = false;
};

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_BPE_HPP
