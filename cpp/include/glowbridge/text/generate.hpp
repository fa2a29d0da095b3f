// Text generation: greedy decoding, sampling and beam search. It sees a model only as a `Sequence`
// of tokens, whatever state lies behind that:
//
//   int append(int32_t token)    adds a token; returns 0 or an error code
//   int predict(Scores &scores)  scores the next token, without changing the sequence
//   stops_at(token, stop_token)  whether the token ends the text
//   save(bytes), restore(bytes)  copy the sequence's kSavedSize bytes out and in, for beam search
#ifndef GLOWBRIDGE_TEXT_GENERATE_HPP
#define GLOWBRIDGE_TEXT_GENERATE_HPP

#include "beams.hpp"
#include "tables.hpp"

namespace glowbridge::text {

// The detokenizer. It looks up each token's bytes, and gives the writer whole UTF-8 characters.
// Bytes that form no character become U+FFFD.
class Speller {
 public:
  // `trim` drops the space that would join the first token to an earlier one.
  Speller(const Strings &spellings, bool trim, glowbridge_writer writer, void *user)
      : spellings_(spellings), trim_(trim), writer_(writer), user_(user) {}

  int operator()(int32_t token) {
    const size_t index = static_cast<size_t>(token);
    for (size_t place = 0; place < spellings_.length(index); ++place) {
      decoder_.put(spellings_[index][place], [this](uint32_t character) { write(character); });
    }
    return status_;
  }

  int finish() {
    decoder_.finish([this](uint32_t character) { write(character); });
    return status_;
  }

 private:
  void write(uint32_t character) {
    const bool skipped = trim_ && character == ' ';
    trim_ = false;
    if (skipped || status_ != 0) return;
    const Utf8 utf8 = to_utf8(character == Utf8Decoder::kInvalid ? 0xFFFD : character);
    status_ = writer_(user_, reinterpret_cast<const char *>(utf8.bytes), utf8.size);
  }

  const Strings &spellings_;
  bool trim_;
  glowbridge_writer writer_;
  void *user_;
  Utf8Decoder decoder_;
  int status_ = 0;
};

// Returns whether every setting is in range. Sampling and beams exclude each other.
inline bool is_valid(const glowbridge_decoding &decoding) {
  const bool samples = decoding.temperature > 0 && decoding.temperature < kInfinity;
  return (decoding.temperature == 0 || (samples && decoding.beams == 1)) && decoding.beams != 0 &&
         decoding.top_p > 0 && decoding.top_p <= 1 && decoding.length_penalty >= -4 &&
         decoding.length_penalty <= 4;
}

// Returns the workspace that `generate` needs. Only beam search needs any.
template <class Sequence>
size_t decoding_workspace_size(const glowbridge_decoding &decoding) {
  return decoding.beams > 1
             ? capped_sum(BeamSearch<Sequence>::workspace_size(decoding), Arena::kAlignment)
             : 0;
}

// Greedy decoding or sampling. Each token is written as soon as it is chosen.
template <class Sequence>
int decode_token_by_token(Sequence &sequence, const glowbridge_decoding &decoding, Speller &out) {
  Random random(decoding.seed);
  for (uint32_t left = decoding.max_tokens; left > 0; --left) {
    Scores scores;
    if (const int status = sequence.predict(scores)) return status;
    const int32_t token = choose(scores, decoding, random);
    if (Sequence::stops_at(token, decoding.stop_token)) break;
    if (const int status = out(token)) return status;
    if (const int status = left > 1 ? sequence.append(token) : 0) return status;
  }
  return 0;
}

// Continues `sequence`, which must hold at least one token, and writes the new text to `out`.
// Returns 0 or an error code.
template <class Sequence>
int generate(Sequence &sequence, const glowbridge_decoding &decoding, Arena arena, Speller out) {
  if (!is_valid(decoding)) return GLOWBRIDGE_INVALID_DECODING;
  if (decoding.beams > 1 &&
      arena.room<uint8_t>() < BeamSearch<Sequence>::workspace_size(decoding)) {
    return GLOWBRIDGE_WORKSPACE_TOO_SMALL;
  }
  const int status = decoding.beams > 1 ? BeamSearch<Sequence>(sequence, decoding, arena).run(out)
                                        : decode_token_by_token(sequence, decoding, out);
  return status != 0 ? status : out.finish();
}

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_GENERATE_HPP
