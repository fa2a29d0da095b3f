// What a tokenizer's stages pass on: symbols, which remember where in the text they came from, and
// in the end tokens. stream.hpp explains what a stage is.
#ifndef GLOWBRIDGE_TEXT_SYMBOLS_HPP
#define GLOWBRIDGE_TEXT_SYMBOLS_HPP

#include "tables.hpp"

namespace glowbridge::text {

// The bytes of the original text that a symbol stands for.
struct Origin {
  static constexpr uint32_t kFurthest = INT32_MAX;

  uint32_t start;
  uint32_t end : 31;
  uint32_t plain : 1;  // whether a special token's spelling is ordinary text here

  // Returns the origin that reaches from this one to `last`.
  Origin through(Origin last) const { return {start, last.end, plain}; }
};

// The codes of the boundaries. Lower codes are Unicode code points.
constexpr uint32_t kBreak = 0x200000;     // between two words
constexpr uint32_t kStripped = 0x200001;  // the next token took `start` and `end` spaces around it
constexpr uint32_t kFailure = 0x300000;   // kFailure + status is an error
constexpr uint32_t kToken = 0x80000000;   // kToken + id is a finished token, such as an added one

// A stage that would have to hold more characters than this on the stack fails.
constexpr size_t kLongestRun = 128;
constexpr uint32_t kRunTooLong = kFailure + GLOWBRIDGE_RUN_TOO_LONG;

// A character or a boundary.
struct Symbol {
  uint32_t code;
  Origin origin;

  bool is_character() const { return code < kBreak; }

  // Returns another character that stands for the same part of the text.
  Symbol as(uint32_t other) const { return {other, origin}; }
};

inline Symbol boundary(uint32_t code) { return {code, {}}; }

// A ring buffer. The caller must not push when it is full.
template <size_t Capacity, class Item = Symbol>
class Queue {
 public:
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  bool full() const { return size_ == Capacity; }
  const Item &operator[](size_t index) const { return items_[(first_ + index) % Capacity]; }
  Item &operator[](size_t index) { return items_[(first_ + index) % Capacity]; }

  void push(Item item) { (*this)[size_++] = item; }

  void drop(size_t count) {
    first_ = (first_ + count) % Capacity;
    size_ -= count;
  }

  Item pop() {
    const Item front = (*this)[0];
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
    const bool queued = symbol.is_character();
    if (queued) push(symbol);
    while (queued ? full() : !empty()) advance();
    return queued;
  }

 private:
  Item items_[Capacity];
  size_t first_ = 0, size_ = 0;
};

// A token with its place in the text.
struct Token : glowbridge_token {
  // How many of its characters are spaces that an added token's lstrip and rstrip took.
  uint32_t stripped_before, stripped_after;
};

// The sink for tokens. It keeps the first error, and discards all tokens after it.
class Tokens {
 public:
  // `receive` takes an int32_t id or a `const Token &`, returns 0 or an error code, and must
  // outlive this object.
  template <class Receive>
  explicit Tokens(Receive *receive) : Tokens(receive, 0) {}

  void put(uint32_t id, Origin origin = {}) {
    if (id == kNone) fail(GLOWBRIDGE_UNKNOWN_TEXT);
    const glowbridge_token token{static_cast<int32_t>(id), 0, 0, 0, origin.start - first_,
                                 origin.end - first_};
    if (status_ == 0) status_ = call_(receiver_, {token, stripped_.start, stripped_.end});
    stripped_ = {};
  }

  // Takes a boundary that has passed through all the stages.
  void put(Symbol symbol) {
    if (symbol.code >= kToken) return put(symbol.code - kToken, symbol.origin);
    if (symbol.code >= kFailure) fail(static_cast<int>(symbol.code - kFailure));
    if (symbol.code == kStripped) stripped_ = symbol.origin;
  }

  void fail(int status) {
    if (status_ == 0) status_ = status;
  }

  // Says which origin is the input's first byte.
  void count_from(uint32_t first) { first_ = first; }

  // Lets the stages leave offsets out, which saves workspace.
  void skip_offsets() { wants_offsets_ = false; }

  bool wants_offsets() const { return wants_offsets_; }
  int status() const { return status_; }

 private:
  template <class Receive, class = decltype((*static_cast<Receive *>(nullptr))(int32_t{}))>
  Tokens(Receive *receive, int)
      : receiver_(receive), call_([](void *receiver, const Token &token) -> int {
          return (*static_cast<Receive *>(receiver))(token.id);
        }) {}

  template <class Receive>
  Tokens(Receive *receive, long)
      : receiver_(receive),
        call_([](void *receiver, const Token &token) -> int {
          return (*static_cast<Receive *>(receiver))(token);
        }),
        wants_offsets_(true) {}

  void *receiver_;
  int (*call_)(void *, const Token &);
  bool wants_offsets_ = false;
  int status_ = 0;
  uint32_t first_ = 0;
  Origin stripped_{};
};

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_SYMBOLS_HPP
