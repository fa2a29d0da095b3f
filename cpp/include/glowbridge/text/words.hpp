// The WordLevel and WordPiece models, which turn a word into ids by looking it up in the
// vocabulary. `kUnknown` is the id of the unknown token, or kNone to fail with
// GLOWBRIDGE_UNKNOWN_TEXT.
#ifndef GLOWBRIDGE_TEXT_WORDS_HPP
#define GLOWBRIDGE_TEXT_WORDS_HPP

#include "stream.hpp"

namespace glowbridge::text {

// Maps each whole word to one id.
template <const Lexicon &kVocabulary, uint32_t kUnknown>
class WordLevel {
 public:
  void add(Symbol symbol) {
    origin_ = word_.empty() ? symbol.origin : origin_.through(symbol.origin);
    word_.add(symbol.code);
  }

  void finish(Tokens &tokens) {
    if (!word_.empty()) tokens.put(word_.value() == kNone ? kUnknown : word_.value(), origin_);
    word_ = Prefix(kVocabulary);
  }

 private:
  Prefix word_{kVocabulary};
  Origin origin_{};
};

// Splits a word greedily into the longest pieces in the vocabulary. All pieces but the first have
// the zero-terminated prefix `kMarker`, usually "##". A word that can't be split, or that has more
// than `kLongest` characters, becomes one unknown token.
template <const Lexicon &kVocabulary, uint32_t kUnknown, const uint32_t *kMarker, size_t kLongest>
class WordPiece {
 public:
  WordPiece() { marked_.add_all(kMarker); }

  void add(Symbol symbol) {
    origin_ = word_.empty() ? symbol.origin : origin_.through(symbol.origin);
    if (!word_.full()) word_.push(symbol);
  }

  void finish(Tokens &tokens) {
    if (!word_.full() && for_each_piece([](uint32_t, Origin) {})) {
      for_each_piece([&](uint32_t id, Origin origin) { tokens.put(id, origin); });
    } else {
      tokens.put(kUnknown, origin_);
    }
    word_.drop(word_.size());
  }

 private:
  template <class Out>
  bool for_each_piece(Out out) const {
    for (size_t place = 0; place < word_.size();) {
      const Match piece = longest_match(place == 0 ? Prefix(kVocabulary) : marked_, word_, place);
      if (piece.length == 0) return false;
      out(piece.value, word_[place].origin.through(word_[place + piece.length - 1].origin));
      place += piece.length;
    }
    return true;
  }

  Queue<kLongest + 1> word_;
  Prefix marked_{kVocabulary};
  Origin origin_{};
};

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_WORDS_HPP
