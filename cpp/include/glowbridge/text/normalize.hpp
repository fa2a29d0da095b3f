// The tokenizer's normalizer stages: lowercasing, stripping accents, and Unicode normalization
// forms. stream.hpp explains what a stage is.
#ifndef GLOWBRIDGE_TEXT_NORMALIZE_HPP
#define GLOWBRIDGE_TEXT_NORMALIZE_HPP

#include "stream.hpp"

namespace glowbridge::text {

// Replaces each character with zero or more others. `kRuleOf` maps a character to an offset into
// `kRules`, where a count is followed by that many items. An item is 2 * code point, or 2 *
// distance + 1 for a character at that distance from the original.
template <const Ranges &kRuleOf, const int32_t *kRules>
struct Replace {
  template <class Out>
  void put(Symbol symbol, Out &out) {
    if (!is_character(symbol)) return out(symbol);
    const int32_t *rule = kRules + kRuleOf[symbol];
    for (int32_t index = 1; index <= rule[0]; ++index) {
      const int32_t relative = rule[index] & 1;
      out((relative ? symbol : 0) + static_cast<Symbol>((rule[index] - relative) / 2));
    }
  }
};

// Hangul is composed by arithmetic: its syllables form a grid of leading, vowel and trailing
// letters. Trailing letter 0 means that there is none.
namespace hangul {
constexpr Symbol kSyllable = 0xAC00, kLead = 0x1100, kVowel = 0x1161, kTrail = 0x11A7;
constexpr Symbol kLeads = 19, kVowels = 21, kTrails = 28, kSyllables = kLeads * kVowels * kTrails;

inline Symbol compose(Symbol first, Symbol second) {
  if (first - kLead < kLeads && second - kVowel < kVowels) {
    return kSyllable + ((first - kLead) * kVowels + second - kVowel) * kTrails;
  }
  const bool open = first - kSyllable < kSyllables && (first - kSyllable) % kTrails == 0;
  return open && second - kTrail - 1 < kTrails - 1 ? first + second - kTrail : kNone;
}
}  // namespace hangul

struct DecomposeHangul {
  template <class Out>
  void put(Symbol symbol, Out &out) {
    using namespace hangul;
    const Symbol index = symbol - kSyllable;
    if (index >= kSyllables) return out(symbol);
    out(kLead + index / (kVowels * kTrails));
    out(kVowel + index / kTrails % kVowels);
    if (index % kTrails != 0) out(kTrail + index % kTrails);
  }
};

// Canonical ordering: sorts each run of combining marks by class, with a stable sort.
template <const Ranges &kClasses>
class OrderMarks {
 public:
  template <class Out>
  void put(Symbol symbol, Out &out) {
    const uint32_t rank = is_character(symbol) ? kClasses[symbol] : 0;
    if (rank == 0 || marks_.full()) {
      marks_.drain(out);
      return out(rank == 0 ? symbol : kRunTooLong);
    }
    size_t place = marks_.size();
    marks_.push(symbol);
    for (; place > 0 && kClasses[marks_[place - 1]] > rank; --place)
      marks_[place] = marks_[place - 1];
    marks_[place] = symbol;
  }

 private:
  Queue<kLongestRun> marks_;
};

// Canonical composition. It must follow OrderMarks, which limits the length of a run of marks.
template <const Ranges &kClasses, const Pairs<uint32_t, 3> &kComposites>
class Compose {
 public:
  template <class Out>
  void put(Symbol symbol, Out &out) {
    const uint32_t rank = is_character(symbol) ? kClasses[symbol] : 0;
    const bool reaches = held_.size() == 1 || (!held_.empty() && last_rank_ < rank);
    if (const Symbol both = reaches ? composite(held_[0], symbol) : kNone; both != kNone) {
      held_[0] = both;
      return;
    }
    if (rank == 0) held_.drain(out);
    if (!is_character(symbol) || (rank != 0 && held_.empty())) return out(symbol);
    held_.push(symbol);
    last_rank_ = rank;
  }

 private:
  static Symbol composite(Symbol first, Symbol second) {
    const uint32_t *found = kComposites.find(first, second);
    return found ? *found : hangul::compose(first, second);
  }

  Queue<1 + kLongestRun> held_;  // a base character, and the marks that it has not absorbed
  uint32_t last_rank_ = 0;
};

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_NORMALIZE_HPP
