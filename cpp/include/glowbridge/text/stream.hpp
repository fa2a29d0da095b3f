// The core of the tokenizer: a chain of stages that pass symbols on one at a time, so that memory
// doesn't grow with the text. A symbol is a Unicode character or a boundary.
//
// A stage, such as a normalizer or a pre-tokenizer, has `put(symbol, out)`. At a boundary it
// flushes whatever it holds, passes the boundary on, and resets.
//
// The chain ends in a word model (WordLevel, WordPiece or BPE), which has `add(character)` and
// `finish(tokens)`. It turns the characters between two boundaries into token ids.
#ifndef GLOWBRIDGE_TEXT_STREAM_HPP
#define GLOWBRIDGE_TEXT_STREAM_HPP

#include "arena.hpp"
#include "tables.hpp"

namespace glowbridge::text {

// A code point, or one of the boundaries below.
using Symbol = uint32_t;
constexpr Symbol kBreak = 0x200000;       // between two words
constexpr Symbol kRunTooLong = 0x200001;  // a stage had to hold more than kLongestRun characters
constexpr Symbol kToken = 0x80000000;     // kToken + id is a finished token, such as an added one
constexpr size_t kLongestRun = 128;

constexpr bool is_character(Symbol symbol) { return symbol < kBreak; }

// A ring buffer of symbols. The caller must not push when it is full.
template <size_t Capacity>
class Queue {
 public:
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  bool full() const { return size_ == Capacity; }
  Symbol operator[](size_t index) const { return items_[(first_ + index) % Capacity]; }
  Symbol &operator[](size_t index) { return items_[(first_ + index) % Capacity]; }

  void push(Symbol symbol) { (*this)[size_++] = symbol; }

  void drop(size_t count) {
    first_ = (first_ + count) % Capacity;
    size_ -= count;
  }

  Symbol pop() {
    const Symbol front = (*this)[0];
    drop(1);
    return front;
  }

  template <class Out>
  void drain(Out &out) {
    while (!empty()) out(pop());
  }

  // Implements look-ahead. A character is queued, and `advance` is called to consume from the front
  // while the queue is full. For a boundary, `advance` is called until the queue is empty, and the
  // result is false: the caller must pass the boundary on.
  template <class Advance>
  bool look_ahead(Symbol symbol, Advance advance) {
    const bool queued = is_character(symbol);
    if (queued) push(symbol);
    while (queued ? full() : !empty()) advance();
    return queued;
  }

 private:
  Symbol items_[Capacity];
  size_t first_ = 0, size_ = 0;
};

// The sink for token ids. It keeps the first error, and discards all ids after it.
class Tokens {
 public:
  // `receive(id)` returns 0 or an error code, and must outlive this object.
  template <class Receive>
  explicit Tokens(Receive *receive)
      : receiver_(receive), call_([](void *receiver, int32_t id) -> int {
          return (*static_cast<Receive *>(receiver))(id);
        }) {}

  void put(uint32_t id) {
    if (id == kNone) fail(GLOWBRIDGE_UNKNOWN_TEXT);
    if (status_ == 0) status_ = call_(receiver_, static_cast<int32_t>(id));
  }

  void fail(int status) {
    if (status_ == 0) status_ = status;
  }

  int status() const { return status_; }

 private:
  void *receiver_;
  int (*call_)(void *, int32_t);
  int status_ = 0;
};

// Connects each stage's output to the next stage. The last type is the word model.
template <class Stage, class... Rest>
class Chain {
 public:
  Chain(Arena arena, Tokens &tokens) : rest_(arena, tokens) {}
  void operator()(Symbol symbol) { stage_.put(symbol, rest_); }

 private:
  Stage stage_;
  Chain<Rest...> rest_;
};

template <class WordModel>
class Chain<WordModel> {
 public:
  Chain(Arena arena, Tokens &tokens) : model_(arena), tokens_(tokens) {}

  void operator()(Symbol symbol) {
    if (is_character(symbol)) return model_.add(symbol);
    model_.finish(tokens_);
    if (symbol == kRunTooLong) tokens_.fail(GLOWBRIDGE_RUN_TOO_LONG);
    if (symbol >= kToken) tokens_.put(symbol - kToken);
  }

 private:
  WordModel model_;
  Tokens &tokens_;
};

// Runs `size` bytes of UTF-8 through the stages, and sends the ids or an error to `tokens`.
template <class... Stages>
void tokenize(const char *text, size_t size, Arena arena, Tokens &tokens) {
  // A byte-order mark says how a file is encoded, and is no part of its text.
  if (size >= 3 && text[0] == '\xEF' && text[1] == '\xBB' && text[2] == '\xBF') {
    text += 3;
    size -= 3;
  }
  Chain<Stages...> chain(arena, tokens);
  for_each_character(text, size, [&](uint32_t character) {
    if (character == Utf8Decoder::kInvalid) tokens.fail(GLOWBRIDGE_INVALID_UTF8);
    if (tokens.status() == 0) chain(character);
  });
  chain(kBreak);
}

// The type of a bundle's generated tokenizer, which also adds the special tokens around a text.
using Tokenizer = void(const char *text, size_t size, Arena arena, Tokens &tokens);

// Calls `receive(id)` on each token, until it returns nonzero. Returns 0 or the first error code.
template <class Receive>
int for_each_token(Tokenizer &tokenizer, const char *text, size_t size, Arena arena,
                   Receive receive) {
  Tokens tokens(&receive);
  tokenizer(text, size, arena, tokens);
  return tokens.status();
}

// Writes up to `capacity` ids, and sets `count` to the number in the whole text. Returns
// GLOWBRIDGE_OUTPUT_TOO_SMALL if they don't all fit.
inline int encode(Tokenizer &tokenizer, const char *text, size_t size, Arena arena, int32_t *ids,
                  size_t capacity, size_t &count) {
  count = 0;
  const int status = for_each_token(tokenizer, text, size, arena, [&](int32_t id) {
    if (count < capacity) ids[count] = id;
    ++count;
    return 0;
  });
  return status == 0 && count > capacity ? GLOWBRIDGE_OUTPUT_TOO_SMALL : status;
}

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_STREAM_HPP
