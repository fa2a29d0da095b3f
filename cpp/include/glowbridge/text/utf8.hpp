// Converts between UTF-8 and Unicode code points.
#ifndef GLOWBRIDGE_TEXT_UTF8_HPP
#define GLOWBRIDGE_TEXT_UTF8_HPP

#include "interface.h"

namespace glowbridge::text {

// The one to four bytes that encode a character.
struct Utf8 {
  uint8_t bytes[4];
  size_t size;

  const uint8_t *begin() const { return bytes; }
  const uint8_t *end() const { return bytes + size; }
};

inline Utf8 to_utf8(uint32_t character) {
  if (character < 0x80) return {{static_cast<uint8_t>(character)}, 1};
  Utf8 result{{}, character < 0x800 ? 2u : character < 0x10000 ? 3u : 4u};
  for (size_t place = result.size - 1; place > 0; --place, character >>= 6) {
    result.bytes[place] = static_cast<uint8_t>(0x80 | (character & 0x3F));
  }
  result.bytes[0] = static_cast<uint8_t>((0xF00u >> result.size) | character);
  return result;
}

// An incremental decoder. Overlong forms, surrogates and values past U+10FFFF are invalid.
class Utf8Decoder {
 public:
  static constexpr uint32_t kInvalid = 0x110000;

  // Takes one byte. Calls `out` on each complete character, and with kInvalid once for each maximal
  // ill-formed sequence.
  template <class Out>
  void put(uint8_t byte, Out &&out) {
    if (missing_ != 0 && byte >= low_ && byte <= high_) {
      value_ = value_ << 6 | (byte & 0x3Fu);
      low_ = 0x80;
      high_ = 0xBF;
      if (--missing_ == 0) out(value_);
      return;
    }
    finish(out);
    if (byte < 0x80) return out(byte);
    if (byte < 0xC2 || byte > 0xF4) return out(kInvalid);
    missing_ = byte < 0xE0 ? 1 : byte < 0xF0 ? 2 : 3;
    value_ = byte & (0x3Fu >> missing_);
    low_ = byte == 0xE0 ? 0xA0 : byte == 0xF0 ? 0x90 : 0x80;
    high_ = byte == 0xED ? 0x9F : byte == 0xF4 ? 0x8F : 0xBF;
  }

  // Ends the input. An incomplete character is reported as kInvalid.
  template <class Out>
  void finish(Out &&out) {
    if (missing_ != 0) out(kInvalid);
    missing_ = 0;
  }

 private:
  uint32_t value_ = 0, missing_ = 0;
  uint32_t low_ = 0, high_ = 0;  // the valid range of the next byte
};

template <class Out>
void for_each_character(const char *text, size_t size, Out &&out) {
  Utf8Decoder decoder;
  for (size_t place = 0; place < size; ++place) decoder.put(static_cast<uint8_t>(text[place]), out);
  decoder.finish(out);
}

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_UTF8_HPP
