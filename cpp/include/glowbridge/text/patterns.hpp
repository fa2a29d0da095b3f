// The stages that search for a regular expression: the Split pre-tokenizer, and the Replace and
// Strip normalizers. The expression is compiled to a deterministic automaton.
#ifndef GLOWBRIDGE_TEXT_PATTERNS_HPP
#define GLOWBRIDGE_TEXT_PATTERNS_HPP

#include "stream.hpp"

namespace glowbridge::text {

struct Automaton {
  static constexpr uint32_t kDead = 0, kStart = 1, kStartOfText = 2;  // states
  static constexpr uint32_t kEnd = 0;  // the class that stands for the end of the text

  const Ranges &classes;  // of the characters
  size_t width;           // the number of classes
  // For each state and class: 2 * the next state, plus 1 if a match ends before this character.
  // The last such match is the one that a backtracking search would find.
  const uint16_t *moves;
  // A bit of its own for each state in which a search can go on for long without a match, else 0.
  const uint32_t *loop_bits;
};

// Finds the matches from left to right, and calls on its `Action`:
//
//   match(symbol, first, last, out)  for each character of a match
//   other(symbol, out)               for any other character, and for a boundary
//
// The workspace holds the characters from the start of a possible match. A search that fails leaves
// its states on them, and a later one stops where it meets those, so time is linear in the text.
template <const Automaton &kPattern, class Action>
class Search {
  struct Slot {
    Symbol symbol;
    uint32_t visited;  // loop bits
  };

 public:
  static constexpr size_t kSlotSize = sizeof(Slot);

  void use(Arena arena, const Tokens &) {
    capacity_ = arena.room<Slot>();
    slots_ = arena.take<Slot>(capacity_);
  }

  template <class Out>
  void put(Symbol symbol, Out &out) {
    if (symbol.is_character() && size_ < capacity_) {
      at(size_++) = {symbol, 0};
      return scan(out);
    }
    while (size_ != 0) {
      move(Automaton::kEnd);
      settle(out);
      scan(out);
    }
    state_ = Automaton::kStartOfText;
    const bool overflowed = symbol.is_character();
    action_.other(overflowed ? boundary(kFailure + GLOWBRIDGE_WORKSPACE_TOO_SMALL) : symbol, out);
  }

 private:
  Slot &at(size_t index) {
    return slots_[index < capacity_ - first_ ? first_ + index : index - (capacity_ - first_)];
  }

  void move(uint32_t character_class) {
    const uint32_t entry = kPattern.moves[state_ * kPattern.width + character_class];
    if (entry & 1) matched_ = scanned_;
    state_ = entry / 2;
  }

  template <class Out>
  void scan(Out &out) {
    while (scanned_ < size_) {
      Slot &slot = at(scanned_);
      const uint32_t bit = kPattern.loop_bits[state_];
      const bool failed_before = scanned_ != 0 && (slot.visited & bit) != 0;
      slot.visited |= bit;
      if (!failed_before) move(kPattern.classes[slot.symbol.code]);
      ++scanned_;
      if (failed_before || state_ == Automaton::kDead) settle(out);
    }
  }

  // Passes on the match at the front, or else one character, and starts the next search.
  template <class Out>
  void settle(Out &out) {
    if (matched_ == 0) action_.other(pop(), out);
    for (size_t place = 0; place < matched_; ++place)
      action_.match(pop(), place == 0, place + 1 == matched_, out);
    scanned_ = matched_ = 0;
    state_ = Automaton::kStart;
  }

  Symbol pop() {
    const Symbol front = at(0).symbol;
    --size_;
    first_ = size_ == 0 || first_ + 1 == capacity_ ? 0 : first_ + 1;
    return front;
  }

  Action action_;
  Slot *slots_ = nullptr;  // a ring buffer
  size_t capacity_ = 0, first_ = 0, size_ = 0;
  size_t scanned_ = 0, matched_ = 0;  // in characters from the front
  uint32_t state_ = Automaton::kStartOfText;
};

// The action that replaces each match with the zero-terminated `kText`.
template <const uint32_t *kText>
struct Substitute {
  template <class Out>
  void match(Symbol symbol, bool, bool last, Out &out) {
    for (const uint32_t *next = kText; last && *next != 0; ++next) out(symbol.as(*next));
  }

  template <class Out>
  void other(Symbol symbol, Out &out) {
    out(symbol);
  }
};

// What becomes of a delimiter.
enum class Behavior { kRemoved, kIsolated, kMergedWithPrevious, kMergedWithNext, kContiguous };

// The action that splits at delimiters: the matches or, with `kInvert`, what lies between them.
template <Behavior kBehavior, bool kInvert>
class Delimit {
 public:
  template <class Out>
  void match(Symbol symbol, bool first, bool, Out &out) {
    put(symbol, first, !kInvert, out);
    between_ = false;
  }

  template <class Out>
  void other(Symbol symbol, Out &out) {
    if (symbol.is_character()) {
      put(symbol, !between_, kInvert, out);
    } else {
      out(symbol);
    }
    between_ = symbol.is_character();
  }

 private:
  template <class Out>
  void put(Symbol symbol, bool first, bool delimiter, Out &out) {
    const bool joins = kBehavior == Behavior::kContiguous           ? delimiter == last_
                       : kBehavior == Behavior::kMergedWithPrevious ? delimiter && !last_
                       : kBehavior == Behavior::kMergedWithNext     ? !delimiter && last_
                                                                    : false;
    if (first && !joins) out(boundary(kBreak));
    if (!delimiter || kBehavior != Behavior::kRemoved) out(symbol);
    last_ = delimiter;
  }

  bool between_ = false;  // whether the last character was outside a match
  bool last_ = false;     // whether it was part of a delimiter
};

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_PATTERNS_HPP
