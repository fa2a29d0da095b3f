// The tokenizer's pre-tokenizer stages, which split a text into words. stream.hpp explains what a
// stage is.
#ifndef GLOWBRIDGE_TEXT_SPLIT_HPP
#define GLOWBRIDGE_TEXT_SPLIT_HPP

#include "stream.hpp"

namespace glowbridge::text {

// Splits by the kind of each character. In `kKinds`, 0 marks a character to drop, and 1 a character
// that is a word of its own. For other kinds, a word ends where the kind changes.
template <const Ranges &kKinds>
class Split {
 public:
  template <class Out>
  void put(Symbol symbol, Out &out) {
    if (!symbol.is_character()) return out(symbol);
    const uint32_t kind = kKinds[symbol.code];
    if (kind != last_ || kind == kAlone) out(boundary(kBreak));
    if (kind != kDropped) out(symbol);
    last_ = kind;
  }

 private:
  static constexpr uint32_t kDropped = 0, kAlone = 1;
  uint32_t last_ = kDropped;
};

// Puts a space before each word that doesn't start with one (ByteLevel's add_prefix_space).
class LeadingSpace {
 public:
  template <class Out>
  void put(Symbol symbol, Out &out) {
    if (at_start_ && symbol.is_character() && symbol.code != ' ') out(symbol.as(' '));
    at_start_ = !symbol.is_character();
    out(symbol);
  }

 private:
  bool at_start_ = true;
};

// Which words Metaspace puts its marker before: its prepend_scheme.
enum class PrependScheme { kAlways, kFirst, kNever };

// Writes each space as `kMarker`, usually U+2581, and with `kSplits` starts a word at each marker.
template <uint32_t kMarker, PrependScheme kScheme, bool kSplits>
class Metaspace {
 public:
  template <class Out>
  void put(Symbol symbol, Out &out) {
    if (symbol.code == ' ') symbol.code = kMarker;
    const bool prepends = kScheme == PrependScheme::kAlways ||
                          (kScheme == PrependScheme::kFirst && symbol.origin.start == 0);
    if (symbol.code == kMarker) {
      if (kSplits) out(boundary(kBreak));
    } else if (at_start_ && prepends && symbol.is_character()) {
      out(symbol.as(kMarker));
    }
    at_start_ = !symbol.is_character();
    out(symbol);
  }

 private:
  bool at_start_ = true;
};

// Splits as GPT-2's regular expression does. A word is one of:
//
//   - an English contraction, such as 's or 'll
//   - a run of letters, of numbers or of other characters, with up to one space before it
//   - a run of white space, without its last character if more text follows
//
// `kKinds` gives 1 for white space, 2 for letters, 3 for numbers and 0 for the rest.
template <const Ranges &kKinds>
class SplitLikeGpt2 {
 public:
  template <class Out>
  void put(Symbol symbol, Out &out) {
    if (ahead_.look_ahead(symbol, [&] { advance(out); })) return;
    run_ = kNone;
    out(symbol);
  }

 private:
  static constexpr uint32_t kSpace = 1;

  template <class Out>
  void advance(Out &out) {
    const uint32_t kind = kKinds[ahead_[0].code];
    size_t length = 1;
    if (kind == kSpace && ahead_.size() > 1 && kKinds[ahead_[1].code] != kSpace) {
      out(boundary(kBreak));
      run_ = ahead_[0].code == ' ' ? kKinds[ahead_[1].code] : kNone;
    } else if (kind != run_) {
      out(boundary(kBreak));
      length += contraction();
      run_ = length > 1 ? kNone : kind;
    }
    while (length-- > 0) out(ahead_.pop());
  }

  // Returns the number of letters in a contraction at the front of the queue, or 0 if none is
  // there.
  size_t contraction() const {
    if (ahead_[0].code != '\'' || ahead_.size() < 2) return 0;
    const uint32_t first = ahead_[1].code, second = ahead_.size() > 2 ? ahead_[2].code : kNone;
    if (first == 's' || first == 't' || first == 'm' || first == 'd') return 1;
    return ((first == 'r' || first == 'v') && second == 'e') || (first == 'l' && second == 'l') ? 2
                                                                                                : 0;
  }

  Queue<3> ahead_;
  uint32_t run_ = kNone;  // the kind that would continue the current word
};

// ByteLevel's mapping: replaces each UTF-8 byte of a character with the character that stands for
// it in a byte-level vocabulary.
template <const uint16_t *kBytesToUnicode>
struct SpellBytes {
  template <class Out>
  void put(Symbol symbol, Out &out) {
    if (!symbol.is_character()) return out(symbol);
    for (const uint8_t byte : to_utf8(symbol.code)) out(symbol.as(kBytesToUnicode[byte]));
  }
};

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_SPLIT_HPP
