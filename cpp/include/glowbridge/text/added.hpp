// The tokenizer stage that recognizes added tokens, such as [MASK], before the text is split into
// words. It takes the leftmost match, and the longest of those that start there.
#ifndef GLOWBRIDGE_TEXT_ADDED_HPP
#define GLOWBRIDGE_TEXT_ADDED_HPP

#include "stream.hpp"

namespace glowbridge::text {

// Template parameters:
//
//   kTokens   maps each token to 4 * id, plus 1 for lstrip, plus 2 for rstrip, plus 2^30 if
//             it is special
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
  static constexpr uint32_t kStripsLeft = 1, kStripsRight = 2, kSpecial = 1u << 30;

  template <class Out>
  void advance(Out &out) {
    const Match match = longest_match(Prefix(kTokens), ahead_, 0);
    if (match.length == 0) return put_text(ahead_.pop(), out);
    if ((match.value & kSpecial) != 0 && is_plain(match.length)) {
      for (size_t left = match.length; left > 0; --left) put_text(ahead_.pop(), out);
      return;
    }
    release_token(out);
    Origin origin = ahead_[0].origin.through(ahead_[match.length - 1].origin);
    ahead_.drop(match.length);
    if ((match.value & kStripsLeft) != 0 && !spaces_.empty()) {
      if (overflowed_) out(boundary(kRunTooLong));
      origin = spaces_[0].origin.through(origin);
      stripped_.start = static_cast<uint32_t>(spaces_.size());
      spaces_.drop(spaces_.size());
    }
    release_spaces(out);
    token_ = {kToken + (match.value & ~kSpecial) / 4, origin};
    if ((match.value & kStripsRight) == 0) release_token(out);
  }

  // Returns whether any of the next `length` characters is from a plain span.
  bool is_plain(size_t length) const {
    for (size_t place = 0; place < length; ++place)
      if (ahead_[place].origin.plain) return true;
    return false;
  }

  // A space joins a token that strips it, or else is held back in case the next token does.
  template <class Out>
  void put_text(Symbol symbol, Out &out) {
    if (!kSpaces[symbol.code]) return pass(symbol, out);
    if (token_.code != kNone) {
      token_.origin = token_.origin.through(symbol.origin);
      ++stripped_.end;
      return;
    }
    if (spaces_.full()) {
      overflowed_ = true;
      out(spaces_.pop());
    }
    spaces_.push(symbol);
  }

  template <class Out>
  void pass(Symbol symbol, Out &out) {
    release_token(out);
    release_spaces(out);
    out(symbol);
  }

  template <class Out>
  void release_token(Out &out) {
    if (token_.code == kNone) return;
    out({kStripped, stripped_});
    out(token_);
    token_.code = kNone;
    stripped_ = {};
  }

  template <class Out>
  void release_spaces(Out &out) {
    spaces_.drain(out);
    overflowed_ = false;
  }

  Queue<kLongest> ahead_;
  Queue<(kSpaces.size > 1 ? kLongestRun : 1)> spaces_;  // those that the next token may still strip
  Symbol token_{kNone, {}};                             // one that may still strip more spaces
  Origin stripped_{};
  bool overflowed_ = false;
};

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_ADDED_HPP
