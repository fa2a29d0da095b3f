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
    if (!symbol.is_character()) return out(symbol);
    const int32_t *rule = kRules + kRuleOf[symbol.code];
    for (int32_t index = 1; index <= rule[0]; ++index) {
      const int32_t relative = rule[index] & 1;
      const uint32_t number = static_cast<uint32_t>((rule[index] - relative) / 2);
      out(symbol.as((relative ? symbol.code : 0) + number));
    }
  }
};

// Puts the zero-terminated `kText` before each stretch of text between added tokens.
template <const uint32_t *kText>
class Prepend {
 public:
  template <class Out>
  void put(Symbol symbol, Out &out) {
    if (at_start_ && symbol.is_character())
      for (const uint32_t *next = kText; *next != 0; ++next) out(symbol.as(*next));
    at_start_ = !symbol.is_character();
    out(symbol);
  }

 private:
  bool at_start_ = true;
};

// Gives out origins as the library does where a normalizer reorders or joins characters: in the
// order in which they came, whichever character they came with.
class Alignment {
 public:
  void push(Origin origin) {
    if (waiting_.full()) waiting_.drop(1);
    waiting_.push(origin);
  }

  // Pushes an origin unless it repeats the last, as in the parts of a decomposed character. Returns
  // how many it pushed.
  uint32_t push_if_new(Origin origin) {
    if (origin.start == newest_) return 0;
    newest_ = origin.start;
    push(origin);
    return 1;
  }

  // Returns the origin of a character that replaces `count` others. One that replaces none shares
  // the last origin.
  Origin take(size_t count) {
    const Origin first = count == 0 || waiting_.empty() ? taken_ : waiting_[0];
    for (; count > 0 && !waiting_.empty(); --count) taken_ = waiting_.pop();
    return first;
  }

  void clear() { waiting_.drop(waiting_.size()); }

 private:
  Queue<kLongestRun + 8, Origin> waiting_;  // a run of marks, and the parts of its base
  Origin taken_{};
  uint32_t newest_ = kNone;
};

// A character that waits for its origin, and the number of characters that it replaces.
struct Unaligned {
  uint32_t code, replaces;
};

// Hangul is composed by arithmetic: its syllables form a grid of leading, vowel and trailing
// letters. Trailing letter 0 means that there is none.
namespace hangul {
constexpr uint32_t kSyllable = 0xAC00, kLead = 0x1100, kVowel = 0x1161, kTrail = 0x11A7;
constexpr uint32_t kLeads = 19, kVowels = 21, kTrails = 28, kSyllables = kLeads * kVowels * kTrails;

inline uint32_t compose(uint32_t first, uint32_t second) {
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
    const uint32_t index = symbol.code - kSyllable;
    if (index >= kSyllables) return out(symbol);
    out(symbol.as(kLead + index / (kVowels * kTrails)));
    out(symbol.as(kVowel + index / kTrails % kVowels));
    if (index % kTrails != 0) out(symbol.as(kTrail + index % kTrails));
  }
};

// Canonical ordering: sorts each run of combining marks by class, with a stable sort. `kDropped`
// is nonzero for marks that the next stage drops, of which a run may have any number.
template <const Ranges &kClasses, const Ranges &kDropped = kNoCharacters>
class OrderMarks {
 public:
  template <class Out>
  void put(Symbol symbol, Out &out) {
    const uint32_t rank = symbol.is_character() ? kClasses[symbol.code] : 0;
    if (rank != 0 && marks_.full() && kDropped[symbol.code]) return;
    if (rank != 0 && (!marks_.full() || make_room())) return insert(symbol, rank);
    while (!marks_.empty()) {
      const Unaligned mark = marks_.pop();
      out({mark.code, alignment_.take(mark.replaces)});
    }
    alignment_.clear();
    if (symbol.is_character()) alignment_.take(alignment_.push_if_new(symbol.origin));
    out(rank == 0 ? symbol : boundary(kRunTooLong));
  }

 private:
  void insert(Symbol symbol, uint32_t rank) {
    const Unaligned mark{symbol.code, alignment_.push_if_new(symbol.origin)};
    size_t place = marks_.size();
    marks_.push(mark);
    for (; place > 0 && kClasses[marks_[place - 1].code] > rank; --place)
      marks_[place] = marks_[place - 1];
    marks_[place] = mark;
  }

  // Removes a mark that would be dropped anyway, and returns whether there was one.
  bool make_room() {
    size_t place = 0;
    while (place < marks_.size() && !kDropped[marks_[place].code]) ++place;
    if (place == marks_.size()) return false;
    for (; place > 0; --place) marks_[place] = marks_[place - 1];
    marks_.drop(1);
    return true;
  }

  Queue<kLongestRun, Unaligned> marks_;
  Alignment alignment_;
};

// Canonical composition. It must follow OrderMarks, which limits the length of a run of marks.
template <const Ranges &kClasses, const Pairs<uint32_t, 3> &kComposites>
class Compose {
 public:
  template <class Out>
  void put(Symbol symbol, Out &out) {
    if (!symbol.is_character()) {
      release(out);
      return out(symbol);
    }
    const uint32_t rank = kClasses[symbol.code], replaces = alignment_.push_if_new(symbol.origin);
    const bool reaches = held_.size() == 1 || (!held_.empty() && last_rank_ < rank);
    const uint32_t both = reaches ? composite(held_[0].code, symbol.code) : kNone;
    if (both != kNone) {
      held_[0] = {both, held_[0].replaces + replaces};
      return;
    }
    if (rank == 0) release(out);
    held_.push({symbol.code, replaces});
    if (rank != 0 && held_.size() == 1) release(out);  // A mark without a base absorbs nothing.
    last_rank_ = rank;
  }

 private:
  static uint32_t composite(uint32_t first, uint32_t second) {
    const uint32_t *found = kComposites.find(first, second);
    return found ? *found : hangul::compose(first, second);
  }

  template <class Out>
  void release(Out &out) {
    while (!held_.empty()) {
      const Unaligned character = held_.pop();
      out({character.code, alignment_.take(character.replaces)});
    }
  }

  Queue<1 + kLongestRun, Unaligned> held_;  // a base, and the marks that it has not absorbed
  Alignment alignment_;
  uint32_t last_rank_ = 0;
};

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_NORMALIZE_HPP
