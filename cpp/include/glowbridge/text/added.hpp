// The tokenizer stage that recognizes added tokens, such as [MASK], before the text is split into
// words. It takes the leftmost match, and the longest of those that start there.
#ifndef GLOWBRIDGE_TEXT_ADDED_HPP
#define GLOWBRIDGE_TEXT_ADDED_HPP

#include "stream.hpp"

namespace glowbridge::text {

// Template parameters:
//
//   kTokens   maps each token to 4 * id, plus 1 for lstrip, plus 2 for rstrip
//   kLongest  the length of the longest token, in characters
//   kSpaces   nonzero for the white space that lstrip and rstrip remove
template <const Lexicon &kTokens, size_t kLongest, const Ranges &kSpaces>
class AddedTokens {
 public:
  template <class Out>
  void put(Symbol symbol, Out &out) {
    if (!ahead_.look_ahead(symbol, [&] { advance(out); })) pass(symbol, out);
  }

 private:
  template <class Out>
  void advance(Out &out) {
    const Match match = longest_match(Prefix(kTokens), ahead_, 0);
    if (match.length == 0)
      return kSpaces[ahead_[0]] ? hold(ahead_.pop(), out) : pass(ahead_.pop(), out);
    ahead_.drop(match.length);
    if (match.value & 1) {
      if (overflowed_) out(kRunTooLong);
      spaces_.drop(spaces_.size());
    }
    pass(kToken + match.value / 4, out);
    stripping_ = match.value & 2;
  }

  // Holds a space back, in case the next token strips it. Drops it after an rstrip token.
  template <class Out>
  void hold(Symbol space, Out &out) {
    if (stripping_) return;
    if (spaces_.full()) {
      overflowed_ = true;
      out(spaces_.pop());
    }
    spaces_.push(space);
  }

  template <class Out>
  void pass(Symbol symbol, Out &out) {
    spaces_.drain(out);
    overflowed_ = stripping_ = false;
    out(symbol);
  }

  Queue<kLongest> ahead_;
  Queue<kLongestRun> spaces_;  // spaces that the next token may still strip
  bool overflowed_ = false, stripping_ = false;
};

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_ADDED_HPP
