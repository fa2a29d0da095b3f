// The core of the tokenizer: a chain of stages that pass symbols on one at a time, so that memory
// doesn't grow with the text. A symbol is a Unicode character or a boundary.
//
// A stage, such as a normalizer or a pre-tokenizer, has `put(symbol, out)`. At a boundary it
// flushes whatever it holds, passes the boundary on, and resets.
//
// The chain ends in a word model (WordLevel, WordPiece, BPE or Unigram), which has `add(symbol)`
// and `finish(tokens)`. It turns the characters between two boundaries into token ids.
//
// A stage or model that holds a whole word does so in the workspace. It then has `kSlotSize`, the
// bytes that it takes for each character, and is given its share through `use(arena, tokens)`.
#ifndef GLOWBRIDGE_TEXT_STREAM_HPP
#define GLOWBRIDGE_TEXT_STREAM_HPP

#include "arena.hpp"
#include "symbols.hpp"

namespace glowbridge::text {

// A part of a text, in whole UTF-8 characters.
struct Span {
  const char *text;
  size_t size;
  bool plain;  // whether the spellings of special tokens stay ordinary text
};

// What an `Input` calls on each of its spans.
struct SpanReader {
  void *reader;
  void (*read)(void *reader, const Span &span);

  void operator()(const Span &span) const { read(reader, span); }
};

// Any number of spans, which are tokenized as one text. `starts_text` is false if they continue a
// text that was tokenized before, which matters where only a text's first word gets a space.
class Input {
 public:
  Input(const Span *spans, size_t count, bool starts_text)
      : spans_(spans), count_(count), starts_text_(starts_text) {}

  // `each(SpanReader &read)` calls `read(span)` on each span, and must outlive this object.
  template <class Each>
  Input(Each *each, bool starts_text)
      : each_(each),
        call_([](const void *callable, SpanReader &read) {
          (*static_cast<Each *>(const_cast<void *>(callable)))(read);
        }),
        starts_text_(starts_text) {}

  void read(SpanReader &reader) const {
    for (size_t index = 0; index < count_; ++index) reader(spans_[index]);
    if (call_) call_(each_, reader);
  }

  bool starts_text() const { return starts_text_; }

 private:
  const Span *spans_ = nullptr;
  size_t count_ = 0;
  const void *each_ = nullptr;
  void (*call_)(const void *, SpanReader &) = nullptr;
  bool starts_text_;
};

template <class Stage, class = void>
inline constexpr size_t kSlotSizeOf = 0;
template <class Stage>
inline constexpr size_t kSlotSizeOf<Stage, decltype(void(Stage::kSlotSize))> = Stage::kSlotSize;

// Connects each stage's output to the next stage. The last type is the word model.
template <class Stage, class... Rest>
class Chain {
 public:
  static constexpr size_t kSlotSize = kSlotSizeOf<Stage> + Chain<Rest...>::kSlotSize;
  // What aligning the shares of the workspace may waste.
  static constexpr size_t kWaste =
      (kSlotSizeOf<Stage> != 0 ? Arena::kAlignment : 0) + Chain<Rest...>::kWaste;

  Chain(Arena arena, Tokens &tokens) : rest_(share(arena, tokens), tokens) {}
  void operator()(Symbol symbol) { stage_.put(symbol, rest_); }

 private:
  // Gives the stage room for as many characters as the later ones get, and returns what is left.
  Arena share(Arena arena, [[maybe_unused]] Tokens &tokens) {
    if constexpr (kSlotSizeOf<Stage> != 0) {
      const size_t room = arena.room<uint8_t>();
      const size_t size = (room > kWaste ? room - kWaste : 0) / kSlotSize * Stage::kSlotSize;
      stage_.use(Arena(arena.take<uint8_t>(size), size), tokens);
    }
    return arena;
  }

  Stage stage_;
  Chain<Rest...> rest_;
};

template <class WordModel>
class Chain<WordModel> {
 public:
  static constexpr size_t kSlotSize = kSlotSizeOf<WordModel>;
  static constexpr size_t kWaste = kSlotSize != 0 ? Arena::kAlignment : 0;

  Chain([[maybe_unused]] Arena arena, Tokens &tokens) : tokens_(tokens) {
    if constexpr (kSlotSize != 0) model_.use(arena, tokens);
  }

  void operator()(Symbol symbol) {
    if (symbol.is_character()) return model_.add(symbol);
    model_.finish(tokens_);
    tokens_.put(symbol);
  }

 private:
  WordModel model_;
  Tokens &tokens_;
};

// The tokenizer that these stages make.
template <class... Stages>
class Pipeline {
 public:
  // Sends the input's tokens, or an error, to `tokens`.
  static void run(const Input &input, Arena arena, Tokens &tokens) {
    // Stages know the start of the text by its origin of 0.
    Pipeline pipeline(arena, tokens, input.starts_text() ? 0 : 1);
    SpanReader reader{&pipeline, [](void *self, const Span &span) {
                        static_cast<Pipeline *>(self)->read(span);
                      }};
    input.read(reader);
    pipeline.chain_(boundary(kBreak));
  }

  // Returns the workspace for a word of `bytes` bytes, to which the stages may add `added` bytes,
  // and which they may then make `growth` times as long.
  static constexpr size_t workspace_size(size_t bytes, size_t added, size_t growth) {
    using All = Chain<Stages...>;
    const size_t characters = capped_product(capped_sum(bytes, added), growth);
    const size_t size = capped_product(characters, All::kSlotSize);
    return size == 0 ? 0 : capped_sum(size, All::kWaste + Arena::kAlignment);
  }

 private:
  Pipeline(Arena arena, Tokens &tokens, uint32_t first)
      : chain_(arena, tokens), tokens_(tokens), place_(first) {
    tokens.count_from(first);
  }

  void read(const Span &span) {
    for_each_character(span.text, span.size, [&](uint32_t character) {
      if (character == Utf8Decoder::kInvalid) tokens_.fail(GLOWBRIDGE_INVALID_UTF8);
      if (tokens_.status() != 0) return;
      const uint32_t start = place_, end = start + static_cast<uint32_t>(to_utf8(character).size);
      if (end <= Origin::kFurthest) {
        place_ = end;
      } else if (tokens_.wants_offsets()) {
        tokens_.fail(GLOWBRIDGE_TEXT_TOO_LONG);
      }
      chain_({character, {start, place_ & Origin::kFurthest, span.plain}});
    });
  }

  Chain<Stages...> chain_;
  Tokens &tokens_;
  uint32_t place_;
};

// Returns a whole text as a span. A byte-order mark says how a file is encoded, and is no part of
// its text.
inline Span whole_text(const char *text, size_t size) {
  const bool marked = size >= 3 && text[0] == '\xEF' && text[1] == '\xBB' && text[2] == '\xBF';
  return marked ? Span{text + 3, size - 3, false} : Span{text, size, false};
}

// Runs `size` bytes of UTF-8 through the stages, and sends the ids or an error to `tokens`.
template <class... Stages>
void tokenize(const char *text, size_t size, Arena arena, Tokens &tokens) {
  const Span span = whole_text(text, size);
  Pipeline<Stages...>::run(Input(&span, 1, true), arena, tokens);
}

// The type of a bundle's generated `span_tokenizer`, which adds no tokens around its input.
using SpanTokenizer = void(const Input &input, Arena arena, Tokens &tokens);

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
