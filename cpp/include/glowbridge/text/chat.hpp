// Applies a chat template, which was compiled to a state machine over the roles of the messages.
// Each message moves the machine to its next state, and writes some pieces: fixed texts, and
// contents.
#ifndef GLOWBRIDGE_TEXT_CHAT_HPP
#define GLOWBRIDGE_TEXT_CHAT_HPP

#include "rules.hpp"
#include "stream.hpp"

namespace glowbridge::text {

// Returns whether Python's `str.strip`, and so Jinja's `trim`, removes this character.
constexpr bool is_python_space(uint32_t c) {
  return (c >= 9 && c <= 13) || (c >= 28 && c <= 32) || c == 0x85 || c == 0xA0 || c == 0x1680 ||
         (c >= 0x2000 && c <= 0x200A) || c == 0x2028 || c == 0x2029 || c == 0x202F || c == 0x205F ||
         c == 0x3000;
}

// `span` must be valid UTF-8.
inline Span trimmed(Span span, bool left, bool right) {
  size_t place = 0, first = span.size, end = 0;
  for_each_character(span.text, span.size, [&](uint32_t character) {
    const size_t start = place;
    place += to_utf8(character).size;
    if (is_python_space(character)) return;
    if (end == 0) first = start;
    end = place;
  });
  if (!left) first = 0;
  if (!right) end = span.size;
  return {span.text + first, end > first ? end - first : 0, span.plain};
}

struct ChatTemplate {
  Strings texts;
  // For each state, each role, and then a message that isn't or is the last: where its record
  // starts, or -1 if the template doesn't allow it.
  const int32_t *transitions;
  // A record is the next state, a count, and that many pieces. A piece is the index of a text, or
  // the complement of the flags below for a content.
  const int32_t *records;
  // What the template looks for in a content. Each has a role, a text's index, and an action.
  Ids phrases;
  uint32_t never_blank;  // a bit for each role whose content must be more than white space

  enum Flag { kOfFirstMessage = 1, kTrimsLeft = 2, kTrimsRight = 4 };
  enum Action { kKeepAfter, kKeepAfterNewlines, kRefuse };
  static constexpr uint32_t kRoles = 3;

  // Calls `read(span)` on each part of the conversation's text, which ends with the prompt for the
  // assistant's turn. Returns 0 or an error code.
  template <class Read>
  int render(const glowbridge_message *messages, size_t count, Read read) const {
    Span first{}, own{};
    uint32_t state = 0;
    for (size_t index = 0; index < count; ++index) {
      const uint32_t role = messages[index].role;
      if (role >= kRoles) return GLOWBRIDGE_BAD_ROLES;
      const int32_t start = transitions[(state * kRoles + role) * 2 + (index + 1 == count)];
      if (start < 0) return GLOWBRIDGE_BAD_ROLES;
      if (const int status = content_of(messages[index], own)) return status;
      if (index == 0) first = own;
      state = static_cast<uint32_t>(records[start]);
      for (const int32_t piece :
           Ids{records + start + 2, static_cast<size_t>(records[start + 1])}) {
        read(piece >= 0 ? text(piece)
                        : trimmed(~piece & kOfFirstMessage ? first : own, ~piece & kTrimsLeft,
                                  ~piece & kTrimsRight));
      }
    }
    return 0;
  }

  Span text(int32_t index) const {
    const size_t at = static_cast<size_t>(index);
    return {reinterpret_cast<const char *>(texts[at]), texts.length(at), false};
  }

  // A content is plain text, in which a special token's spelling doesn't become that token.
  int content_of(const glowbridge_message &message, Span &content) const {
    content = {message.content, message.size, true};
    bool is_valid = true;
    for_each_character(content.text, content.size,
                       [&](uint32_t character) { is_valid &= character != Utf8Decoder::kInvalid; });
    if (!is_valid) return GLOWBRIDGE_INVALID_UTF8;
    for (const int32_t *phrase = phrases.begin(); phrase != phrases.end(); phrase += 3) {
      if (static_cast<uint32_t>(phrase[0]) != message.role) continue;
      size_t cut = end_of_last(content, text(phrase[1]));
      if (cut == 0) continue;
      if (phrase[2] == kRefuse) return GLOWBRIDGE_BAD_CONTENT;
      while (phrase[2] == kKeepAfterNewlines && cut < content.size && content.text[cut] == '\n')
        ++cut;
      content = {content.text + cut, content.size - cut, true};
    }
    const bool may_be_blank = (never_blank >> message.role & 1) == 0;
    return may_be_blank || trimmed(content, true, true).size != 0 ? 0 : GLOWBRIDGE_BAD_CONTENT;
  }

  // Returns where the last `phrase` in `content` ends, or 0 if there is none.
  static size_t end_of_last(Span content, Span phrase) {
    size_t end = 0;
    for (size_t start = 0; start + phrase.size <= content.size;) {
      size_t equal = 0;
      while (equal < phrase.size && content.text[start + equal] == phrase.text[equal]) ++equal;
      start = equal == phrase.size ? end = start + equal : start + 1;
    }
    return end;
  }
};

// A conversation, with the template and the tokenizer that turn it into tokens.
struct Messages {
  const ChatTemplate &chat_template;
  SpanTokenizer &tokenizer;
  const glowbridge_message *first;
  size_t count;

  // Calls `receive(id)` on each token, until it returns nonzero. Returns 0 or the first error code.
  template <class Receive>
  int for_each_token(Arena arena, Receive receive) const {
    if (count == 0) return GLOWBRIDGE_EMPTY_TEXT;
    if (const int status = chat_template.render(first, count, [](Span) {})) return status;
    auto each = [this](SpanReader &read) { chat_template.render(first, count, read); };
    Tokens tokens(&receive);
    tokenizer(Input(&each, true), arena, tokens);
    return tokens.status();
  }

  // Writes up to `capacity` ids, and sets `total` to the number in the whole conversation.
  int encode(Arena arena, int32_t *ids, size_t capacity, size_t &total) const {
    total = 0;
    const int status = for_each_token(arena, [&](int32_t id) {
      if (total < capacity) ids[total] = id;
      ++total;
      return 0;
    });
    return status == 0 && total > capacity ? GLOWBRIDGE_OUTPUT_TOO_SMALL : status;
  }
};

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_CHAT_HPP
