// The types of a tokenizer's constant tables, and their lookups, which are all binary searches. The
// tables themselves are in the generated NAME.tokenizer.cpp.
#ifndef GLOWBRIDGE_TEXT_TABLES_HPP
#define GLOWBRIDGE_TEXT_TABLES_HPP

#include "utf8.hpp"

// A vocabulary is one string literal, of more bytes than the standard asks compilers to take.
#ifdef __clang__
#pragma clang diagnostic ignored "-Woverlength-strings"
#endif

namespace glowbridge::text {

// Returns the first index in [low, high) for which `before` is false, or `high` if there is none.
template <class Before>
size_t bisect(size_t low, size_t high, Before before) {
  while (low < high) {
    const size_t middle = low + (high - low) / 2;
    if (before(middle)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// Maps every code point to a value. The first range starts at 0, and each ends where the next
// starts.
struct Ranges {
  const uint32_t *starts;
  const uint16_t *values;
  size_t size;

  uint32_t operator[](uint32_t character) const {
    return values[bisect(1, size, [&](size_t range) { return starts[range] <= character; }) - 1];
  }
};

inline constexpr uint32_t kNoText[] = {0};
inline constexpr uint16_t kZero[] = {0};
inline constexpr Ranges kNoCharacters{kNoText, kZero, 1};

// Byte strings, stored end to end. `offsets` has `size` + 1 entries.
struct Strings {
  const uint8_t *bytes;
  const uint32_t *offsets;
  size_t size;

  const uint8_t *operator[](size_t index) const { return bytes + offsets[index]; }
  size_t length(size_t index) const { return offsets[index + 1] - offsets[index]; }
};

constexpr uint32_t kNone = UINT32_MAX;

// The ids of the tokens <0x00> to <0xFF>, which spell a character that isn't in the vocabulary.
struct ByteFallback {
  const uint32_t *ids;  // null without byte fallback; kNone for a byte that has no token

  bool spells(uint32_t character) const {
    for (const uint8_t byte : to_utf8(character))
      if (ids == nullptr || ids[byte] == kNone) return false;
    return true;
  }
};

inline constexpr ByteFallback kNoByteFallback{nullptr};

// Maps strings to values, as a vocabulary does. The keys are sorted.
struct Lexicon {
  Strings keys;
  const uint32_t *values;
};

// A cursor that walks a lexicon like a trie: the range of keys that start with the characters added
// so far.
class Prefix {
 public:
  explicit Prefix(const Lexicon &lexicon) : lexicon_(&lexicon), high_(lexicon.keys.size) {}

  // Appends a character, and returns whether any key still matches.
  bool add(uint32_t character) {
    const Strings &keys = lexicon_->keys;
    for (const uint8_t byte : to_utf8(character)) {
      const auto next = [&](size_t key) {
        return keys.length(key) > depth_ ? keys[key][depth_] : -1;
      };
      low_ = bisect(low_, high_, [&](size_t key) { return next(key) < byte; });
      high_ = bisect(low_, high_, [&](size_t key) { return next(key) == byte; });
      ++depth_;
    }
    return low_ < high_;
  }

  // Appends characters up to a terminating zero.
  void add_all(const uint32_t *characters) {
    while (*characters != 0) add(*characters++);
  }

  bool empty() const { return depth_ == 0; }

  // Returns the value of the key that is exactly these characters, or kNone.
  uint32_t value() const {
    return low_ < high_ && lexicon_->keys.length(low_) == depth_ ? lexicon_->values[low_] : kNone;
  }

 private:
  const Lexicon *lexicon_;
  size_t low_ = 0, high_, depth_ = 0;
};

struct Match {
  size_t length;  // in characters; 0 when nothing matches
  uint32_t value;
};

// Finds the longest key that continues `prefix` with the characters from index `first` on.
template <class Characters>
Match longest_match(Prefix prefix, const Characters &characters, size_t first) {
  Match match{0, kNone};
  for (size_t place = first; place < characters.size() && prefix.add(characters[place].code); ++place) {
    if (prefix.value() != kNone) match = {place + 1 - first, prefix.value()};
  }
  return match;
}

// Rows of `Width` numbers, sorted by the first two, which are the key. BPE's merges are an example.
template <class Number, size_t Width>
struct Pairs {
  const Number *rows;
  size_t size;

  // Returns the rest of the row that starts with `left` and `right`, or null if there is none.
  const Number *find(uint32_t left, uint32_t right) const {
    const size_t index = bisect(0, size, [&](size_t candidate) {
      const Number *row = rows + candidate * Width;
      return row[0] < left || (row[0] == left && row[1] < right);
    });
    const Number *row = rows + index * Width;
    return index < size && row[0] == left && row[1] == right ? row + 2 : nullptr;
  }
};

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_TABLES_HPP
