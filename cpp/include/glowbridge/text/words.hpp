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
  explicit WordLevel(Arena) {}

  void add(uint32_t character) { word_.add(character); }

  void finish(Tokens &tokens) {
    if (!word_.empty()) tokens.put(word_.value() == kNone ? kUnknown : word_.value());
    word_ = Prefix(kVocabulary);
  }

 private:
  Prefix word_{kVocabulary};
};

// Splits a word greedily into the longest pieces in the vocabulary. All pieces but the first have
// the zero-terminated prefix `kMarker`, usually "##". A word that can't be split, or that has more
// than `kLongest` characters, becomes one unknown token.
template <const Lexicon &kVocabulary, uint32_t kUnknown, const uint32_t *kMarker, size_t kLongest>
class WordPiece {
 public:
  explicit WordPiece(Arena) {
    for (const uint32_t *character = kMarker; *character != 0; ++character) marked_.add(*character);
  }

  void add(uint32_t character) {
    if (!word_.full()) word_.push(character);
  }

  void finish(Tokens &tokens) {
    if (!word_.full() && for_each_piece([](uint32_t) {})) {
      for_each_piece([&](uint32_t id) { tokens.put(id); });
    } else {
      tokens.put(kUnknown);
    }
    word_.drop(word_.size());
  }

 private:
  template <class Out>
  bool for_each_piece(Out out) const {
    for (size_t place = 0; place < word_.size();) {
      const Match piece = longest_match(place == 0 ? Prefix(kVocabulary) : marked_, word_, place);
      if (piece.length == 0) return false;
      out(piece.value);
      place += piece.length;
    }
    return true;
  }

  Queue<kLongest + 1> word_;
  Prefix marked_{kVocabulary};
};

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_WORDS_HPP
