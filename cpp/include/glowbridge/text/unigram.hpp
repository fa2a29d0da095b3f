// SentencePiece's Unigram model. It splits a word into the pieces whose scores have the highest
// sum, by Viterbi's algorithm. Time and workspace are linear in the length of the word.
#ifndef GLOWBRIDGE_TEXT_UNIGRAM_HPP
#define GLOWBRIDGE_TEXT_UNIGRAM_HPP

#include "stream.hpp"

namespace glowbridge::text {

// Template parameters:
//
//   kVocabulary  maps pieces to ids
//   kScores      the score of each id, and after them that of an unknown character
//   kSize        the number of ids
//   kUnknown     the id of the unknown token, or kNone to fail with GLOWBRIDGE_UNKNOWN_TEXT
//   kBytes       the tokens that spell unknown text, if the model has byte fallback
template <const Lexicon &kVocabulary, const auto &kScores, size_t kSize, uint32_t kUnknown,
          const ByteFallback &kBytes>
class Unigram {
  // A character of the word, with the best split of the word up to and including it.
  struct Node {
    double score;  // a double, as in the library, since rounding decides between near ties
    Symbol symbol;
    uint32_t id, length;  // of the split's last piece; the length is 0 until there is one
    uint32_t last;        // if a piece of the final split starts here, its last character
  };

 public:
  static constexpr size_t kSlotSize = sizeof(Node);

  void use(Arena arena, const Tokens &) {
    capacity_ = arena.room<Node>() < INT32_MAX ? arena.room<Node>() : INT32_MAX;
    nodes_ = arena.take<Node>(capacity_);
  }

  void add(Symbol symbol) {
    overflowed_ = size_ == capacity_;
    if (!overflowed_) nodes_[size_++] = {0, symbol, 0, 0, 0};
  }

  void finish(Tokens &tokens) {
    if (overflowed_) return tokens.fail(GLOWBRIDGE_WORKSPACE_TOO_SMALL);
    for (uint32_t first = 0; first < size_; ++first) extend_from(first, tokens);
    for (uint32_t end = size_; end > 0; end -= nodes_[end - 1].length)
      nodes_[end - nodes_[end - 1].length].last = end - 1;
    for (uint32_t first = 0; first < size_;) first = put_piece(first, tokens);
    size_ = 0;
  }

 private:
  // Tries each piece that starts at `first`. On a tie the earlier, and so longer, last piece stays.
  void extend_from(uint32_t first, Tokens &tokens) {
    const double before = first == 0 ? 0 : nodes_[first - 1].score;
    const auto offer = [&](uint32_t last, uint32_t id, double score) {
      Node &node = nodes_[last];
      if (node.length != 0 && !(score + before > node.score)) return;
      if (id == kNone) tokens.fail(GLOWBRIDGE_UNKNOWN_TEXT);
      node = {score + before, node.symbol, id, last + 1 - first, 0};
    };
    bool known = false;
    Prefix piece(kVocabulary);
    for (uint32_t last = first; last < size_ && piece.add(nodes_[last].symbol.code); ++last) {
      if (piece.value() == kNone) continue;
      offer(last, piece.value(), static_cast<double>(kScores[piece.value()]));
      known = known || last == first;
    }
    if (!known) offer(first, kUnknown, static_cast<double>(kScores[kSize]));
  }

  // Writes the piece that starts at `first`, and returns where the next one starts.
  uint32_t put_piece(uint32_t first, Tokens &tokens) const {
    const auto id_at = [&](uint32_t start) { return nodes_[nodes_[start].last].id; };
    uint32_t end = nodes_[first].last + 1;
    if (id_at(first) != kUnknown) {
      tokens.put(id_at(first), origin_of(first, end));
      return end;
    }
    while (end < size_ && id_at(end) == kUnknown) end = nodes_[end].last + 1;
    put_unknown(first, end, tokens);
    return end;
  }

  // Writes a run of unknown pieces as one token, or as its bytes.
  void put_unknown(uint32_t first, uint32_t end, Tokens &tokens) const {
    Prefix whole(kVocabulary);
    bool spelled = true;
    for (uint32_t place = first; place < end; ++place) {
      whole.add(nodes_[place].symbol.code);
      spelled = spelled && kBytes.spells(nodes_[place].symbol.code);
    }
    const Origin origin = origin_of(first, end);
    if (whole.value() != kNone) return tokens.put(whole.value(), origin);
    if (!spelled) return tokens.put(kUnknown, origin);
    for (uint32_t place = first; place < end; ++place)
      for (const uint8_t byte : to_utf8(nodes_[place].symbol.code))
        tokens.put(kBytes.ids[byte], origin);
  }

  Origin origin_of(uint32_t first, uint32_t end) const {
    return nodes_[first].symbol.origin.through(nodes_[end - 1].symbol.origin);
  }

  Node *nodes_ = nullptr;
  size_t capacity_ = 0;
  uint32_t size_ = 0;
  bool overflowed_ = false;
};

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_UNIGRAM_HPP
