// The detokenizer, which turns generated tokens into text as the tokenizer's decoder does.
#ifndef GLOWBRIDGE_TEXT_DETOKENIZE_HPP
#define GLOWBRIDGE_TEXT_DETOKENIZE_HPP

#include "symbols.hpp"

namespace glowbridge::text {

// Looks up each token's bytes, and gives the writer whole UTF-8 characters. Bytes that form no
// character become U+FFFD.
class Speller {
 public:
  // `trim` says that the first token starts a text, and so loses the space that would join it to an
  // earlier one.
  Speller(const Strings &spellings, bool trim, glowbridge_writer writer, void *user)
      : spellings_(spellings), trim_(trim), writer_(writer), user_(user) {}

  int operator()(int32_t token) {
    const size_t index = static_cast<size_t>(token);
    const uint8_t *next = spellings_[index], *end = next + spellings_.length(index);
    if (next == end) return status_;
    if (*next == kFallbackByte) {
      put_fallback_byte(next[1]);
      return status_;
    }
    end_fallback();
    if (*next == kAfterWord) {
      if (first_ && !trim_) space_due_ = true;
      trim_ = false;
      ++next;
    }
    first_ = false;
    if (space_due_) write(' ');
    space_due_ = false;
    const uint8_t *other = next;
    while (other != end && *other != kIfFirst) ++other;
    if (other != end && trim_) {
      next = other + 1;
      trim_ = false;
    } else {
      end = other;
    }
    for (; next != end; ++next) {
      space_due_ = *next == kSpaceUnlessLast && next + 1 == end;
      const uint8_t byte = *next == kSpaceUnlessLast ? uint8_t{' '} : *next;
      if (!space_due_) decoder_.put(byte, [this](uint32_t character) { write(character); });
    }
    return status_;
  }

  int finish() {
    end_fallback();
    decoder_.finish([this](uint32_t character) { write(character); });
    return status_;
  }

 private:
  // The marks in a spelling.
  static constexpr uint8_t kAfterWord = 0xFC;     // a space, if it is the first to continue a text
  static constexpr uint8_t kFallbackByte = 0xFD;  // before the byte of a token such as <0xE2>
  static constexpr uint8_t kIfFirst = 0xFE;       // before the spelling that starts a text
  static constexpr uint8_t kSpaceUnlessLast = 0xFF;

  // A run of byte tokens is held back, since one bad byte in it makes every byte a U+FFFD.
  void put_fallback_byte(uint8_t byte) {
    if (run_.full() && !run_is_bad_) end_fallback();
    ++run_bytes_;
    decoder_.put(byte, [this](uint32_t character) {
      run_is_bad_ = run_is_bad_ || character == Utf8Decoder::kInvalid;
      if (!run_is_bad_) run_.push(character);
    });
  }

  void end_fallback() {
    if (run_bytes_ == 0) return;
    decoder_.finish([this](uint32_t) { run_is_bad_ = true; });
    for (size_t place = 0; place < (run_is_bad_ ? run_bytes_ : run_.size()); ++place)
      write(run_is_bad_ ? Utf8Decoder::kInvalid : run_[place]);
    run_.drop(run_.size());
    run_bytes_ = 0;
    run_is_bad_ = false;
  }

  void write(uint32_t character) {
    const bool skipped = trim_ && character == ' ';
    trim_ = false;
    if (skipped || status_ != 0) return;
    const Utf8 utf8 = to_utf8(character == Utf8Decoder::kInvalid ? 0xFFFD : character);
    status_ = writer_(user_, reinterpret_cast<const char *>(utf8.bytes), utf8.size);
  }

  const Strings &spellings_;
  bool trim_;
  glowbridge_writer writer_;
  void *user_;
  Utf8Decoder decoder_;
  Queue<kLongestRun, uint32_t> run_{};  // the characters of the byte tokens held back
  size_t run_bytes_ = 0;
  bool run_is_bad_ = false, space_due_ = false, first_ = true;
  int status_ = 0;
};

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_DETOKENIZE_HPP
