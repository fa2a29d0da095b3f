// The tokenizer's post-processor. It puts special tokens around one text or a pair of texts, gives
// each token its type id and its offsets, and truncates.
#ifndef GLOWBRIDGE_TEXT_PAIRS_HPP
#define GLOWBRIDGE_TEXT_PAIRS_HPP

#include "stream.hpp"

namespace glowbridge::text {

enum class Side { kNeither, kLeft, kRight };

// One text, or two if `pair` isn't null.
struct Texts {
  const char *text;
  size_t size;
  const char *pair;
  size_t pair_size;
  // It is read as the start of the first text, whose offsets then count from the prompt's start.
  const char *prompt = "";
  size_t prompt_size = 0;
  bool offsets = true;  // false if the tokens' offsets won't be read
};

// With more tokens than `most`, special ones included, the texts lose some on `side`. If that is
// kNeither, the result is GLOWBRIDGE_TEXT_TOO_LONG.
struct Truncation {
  size_t most = SIZE_MAX;
  Side side = Side::kNeither;
};

// The special tokens and the texts, in the order in which the model takes them.
struct Layout {
  static constexpr int32_t kFirstText = -1, kSecondText = -2;

  const int32_t *parts;  // for each part an id or one of the above, and then its type id
  size_t size;           // the number of parts
};

// Leaves the spaces at a token's ends out of its offsets (trim_offsets).
struct Trimming {
  const uint16_t *kind_of;  // for each id below `size`; the other tokens have no such spaces
  size_t size;
  const uint32_t *spaces;  // each kind's numbers at the start and the end; null for no trimming
  bool keeps_first_space;  // add_prefix_space
};

// The type of a bundle's generated `format`.
struct Format {
  SpanTokenizer *tokenizer;
  Layout single, pair;  // `pair` is empty if the tokenizer has no form for pairs
  Trimming trimming;
};

// Moves a token's offsets past its spaces. `first` says whether it is its text's first token.
inline void trim(const Trimming &trimming, const Span &span, bool first, Token &token) {
  const size_t id = static_cast<size_t>(token.id);
  const uint32_t *spaces = trimming.spaces + 2 * (id < trimming.size ? trimming.kind_of[id] : 0);
  uint32_t before = spaces[0] + token.stripped_before, after = spaces[1] + token.stripped_after;
  if ((first || token.start == 0) && trimming.keeps_first_space && before == 1) before = 0;
  const auto inside = [&](size_t place) {
    return place < span.size && (span.text[place] & 0xC0) == 0x80;
  };
  for (; before > 0 && token.start < token.end; --before)
    while (inside(++token.start)) continue;
  size_t end = token.end;
  for (; after > 0 && end > 0; --after)
    while (inside(--end)) continue;
  if (after == 0) token.end = end > token.start ? end : token.start;
}

// Shortens two lengths to `room` together, as the library's "longest_first" does.
inline void shorten_longest_first(size_t room, size_t &first, size_t &second) {
  if (first + second <= room) return;
  size_t &shorter = first > second ? second : first, &longer = first > second ? first : second;
  if (shorter > room / 2) shorter = room / 2;
  longer = room - shorter;
}

// Calls `receive` on the tokens of one text from index `skipped` on, `kept` of them at most.
template <class Receive>
int for_each_token_of(const Format &format, const Texts &texts, size_t which, size_t skipped,
                      size_t kept, Arena arena, Receive receive) {
  const size_t size = which == 0 ? texts.size : texts.pair_size;
  const Span spans[] = {{texts.prompt, which == 0 ? texts.prompt_size : 0, false},
                        whole_text(which == 0 ? texts.text : texts.pair, size)};
  const Span &span = spans[1];
  size_t index = 0;
  auto each = [&](Token token) -> int {
    if (format.trimming.spaces != nullptr) trim(format.trimming, span, index == skipped, token);
    token.start += size - span.size;
    token.end += size - span.size;
    const bool wanted = index >= skipped && index - skipped < kept;
    ++index;
    return wanted ? receive(token) : 0;
  };
  Tokens tokens(&each);
  if (!texts.offsets) tokens.skip_offsets();
  format.tokenizer(Input(spans, 2, true), arena, tokens);
  return tokens.status();
}

// Calls `receive(const Token &)` on each token that the model takes, until it returns nonzero. Sets
// `dropped` to the number of tokens cut off. Returns 0 or the first error code. With a limit,
// errors in the texts are found before the first call.
template <class Receive>
int for_each_token(const Format &format, const Texts &texts, Truncation truncation, Arena arena,
                   size_t &dropped, Receive receive) {
  const Layout &layout = texts.pair != nullptr ? format.pair : format.single;
  const size_t count = texts.pair != nullptr ? 2 : 1;
  size_t kept[] = {SIZE_MAX, SIZE_MAX}, skipped[] = {0, 0};
  dropped = 0;
  if (layout.size == 0) return GLOWBRIDGE_NO_PAIRS;
  if (truncation.most != SIZE_MAX) {
    size_t lengths[] = {0, 0};
    for (size_t which = 0; which < count; ++which) {
      const auto tally = [&](const Token &) { return ++lengths[which], 0; };
      const int status = for_each_token_of(format, texts, which, 0, SIZE_MAX, arena, tally);
      if (status != 0) return status;
    }
    const size_t special = layout.size - count;
    if (truncation.most < special) return GLOWBRIDGE_TEXT_TOO_LONG;
    kept[0] = lengths[0];
    kept[1] = lengths[1];
    shorten_longest_first(truncation.most - special, kept[0], kept[1]);
    const size_t excess = lengths[0] - kept[0] + lengths[1] - kept[1];
    if (excess != 0 && truncation.side == Side::kNeither) return GLOWBRIDGE_TEXT_TOO_LONG;
    dropped = excess;
    for (size_t which = 0; which < count && truncation.side == Side::kLeft; ++which)
      skipped[which] = lengths[which] - kept[which];
  }
  for (size_t part = 0; part < layout.size; ++part) {
    const int32_t id = layout.parts[2 * part], type_id = layout.parts[2 * part + 1];
    const size_t which = id == Layout::kSecondText;
    const auto typed = [&](Token token) -> int {
      token.type_id = type_id;
      token.text = id == Layout::kSecondText;
      return receive(static_cast<const Token &>(token));
    };
    const int status = id >= 0 ? typed(Token{{id, 0, 1, 0, 0, 0}, 0, 0})
                               : for_each_token_of(format, texts, which, skipped[which],
                                                   kept[which], arena, typed);
    if (status != 0) return status;
  }
  return 0;
}

// Writes `pick(token)` for up to `capacity` tokens, and sets `count` to the number of all tokens.
// Returns GLOWBRIDGE_OUTPUT_TOO_SMALL if they don't all fit.
template <class Item, class Pick>
int collect(const Format &format, const Texts &texts, Arena arena, Item *items, size_t capacity,
            size_t &count, Pick pick) {
  size_t dropped = 0;
  count = 0;
  const int status = for_each_token(format, texts, {}, arena, dropped, [&](const Token &token) {
    if (count < capacity) items[count] = pick(token);
    ++count;
    return 0;
  });
  return status == 0 && count > capacity ? GLOWBRIDGE_OUTPUT_TOO_SMALL : status;
}

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_PAIRS_HPP
