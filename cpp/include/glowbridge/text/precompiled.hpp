// SentencePiece's precompiled normalizer, as the `tokenizers` library applies it. A grapheme
// cluster of under six bytes is replaced as a whole by the rule for its shortest prefix that has
// one. In any other cluster, each character is replaced on its own.
#ifndef GLOWBRIDGE_TEXT_PRECOMPILED_HPP
#define GLOWBRIDGE_TEXT_PRECOMPILED_HPP

#include "normalize.hpp"

namespace glowbridge::text {

// Finds where grapheme clusters start, by Unicode's rules (UAX #29). It leaves out those for Hangul
// and flags, which only join characters that no short cluster replaces. `kKinds` gives the flags
// below for each character.
template <const Ranges &kKinds>
class Graphemes {
 public:
  // Takes the next character, and returns whether it starts a cluster.
  bool starts_at(uint32_t character) {
    const uint32_t kind = kKinds[character];
    bool joins = last_ == '\r' && character == '\n';
    if (((kind | last_kind_) & kControl) == 0) {
      joins = (kind & kJoinsPrevious) != 0 || (last_kind_ & kJoinsNext) != 0 ||
              ((kind & kPictograph) != 0 && emoji_joined_) || ((kind & kConsonant) != 0 && linked_);
    }
    emoji_joined_ = in_emoji_ && character == kZeroWidthJoiner;
    in_emoji_ = (kind & kPictograph) != 0 || (in_emoji_ && (kind & kExtendsEmoji) != 0);
    const bool extends = in_conjunct_ && (kind & kExtendsConjunct) != 0;
    linked_ = extends && (linked_ || (kind & kLinker) != 0);
    in_conjunct_ = extends || (kind & kConsonant) != 0;
    last_ = character;
    last_kind_ = kind;
    return !joins;
  }

 private:
  static constexpr uint32_t kControl = 1, kJoinsPrevious = 2, kJoinsNext = 4, kPictograph = 8,
                            kExtendsEmoji = 16, kConsonant = 32, kLinker = 64,
                            kExtendsConjunct = 128;
  static constexpr uint32_t kZeroWidthJoiner = 0x200D;

  uint32_t last_ = 0, last_kind_ = kControl;
  bool in_emoji_ = false, emoji_joined_ = false, in_conjunct_ = false, linked_ = false;
};

// `kRules` maps a text to the index of its replacement in `kResults`. No rule starts with another.
template <const Lexicon &kRules, const Strings &kResults, const Ranges &kKinds>
class Precompiled {
 public:
  template <class Out>
  void put(Symbol symbol, Out &out) {
    if (!symbol.is_character()) {
      end_cluster(out);
      release(out);
      alignment_.clear();
      graphemes_ = {};
      started_ = false;
      return out(symbol);
    }
    if (graphemes_.starts_at(symbol.code)) end_cluster(out);
    cluster_.push(symbol);
    if (bytes_ < kLongCluster) bytes_ += to_utf8(symbol.code).size;
    if (bytes_ >= kLongCluster) replace_each(out);
  }

 private:
  static constexpr size_t kLongCluster = 6;

  template <class Out>
  void end_cluster(Out &out) {
    const Match rule = longest_match(Prefix(kRules), cluster_, 0);
    if (rule.length != 0) replace(cluster_.size(), rule.value, out);
    replace_each(out);
    bytes_ = 0;
  }

  template <class Out>
  void replace_each(Out &out) {
    while (!cluster_.empty()) {
      Prefix rule(kRules);
      rule.add(cluster_[0].code);
      if (rule.value() != kNone) {
        replace(1, rule.value(), out);
      } else {
        release(out);
        alignment_.push(cluster_[0].origin);
        held_ = {cluster_.pop().code, 1};
      }
    }
  }

  // Replaces the first `count` characters. The last character written also stands for any that are
  // left over, and so it is held back.
  template <class Out>
  void replace(size_t count, uint32_t result, Out &out) {
    uint32_t left = static_cast<uint32_t>(count);
    for (; count > 0; --count) alignment_.push(cluster_.pop().origin);
    const char *const text = reinterpret_cast<const char *>(kResults[result]);
    for_each_character(text, kResults.length(result), [&](uint32_t character) {
      release(out);
      held_ = {character, left > 0};
      left -= held_.replaces;
    });
    if (left == 0) return;
    if (held_.code != kNone) {
      held_.replaces += left;
      release(out);
    } else if (started_) {
      alignment_.take(left);  // Before the first character, the library doesn't skip them.
    }
  }

  template <class Out>
  void release(Out &out) {
    if (held_.code == kNone) return;
    out({held_.code, alignment_.take(held_.replaces)});
    held_.code = kNone;
    started_ = true;
  }

  Graphemes<kKinds> graphemes_;
  Queue<kLongCluster> cluster_;
  size_t bytes_ = 0;  // of the cluster so far
  Unaligned held_{kNone, 0};
  bool started_ = false;  // whether a character has been passed on since the last boundary
  Alignment alignment_;
};

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_PRECOMPILED_HPP
