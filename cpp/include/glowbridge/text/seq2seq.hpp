// Starts an encoder-decoder: fills the encoder's input, runs the encoder once, and gives the decoder
// its first tokens. Each function returns 0 or an error code.
#ifndef GLOWBRIDGE_TEXT_SEQ2SEQ_HPP
#define GLOWBRIDGE_TEXT_SEQ2SEQ_HPP

#include "pairs.hpp"
#include "sequence.hpp"

namespace glowbridge::text {

// The model as decoding sees it. Its calls read what the encoder left, and don't run it again.
template <class Model>
struct DecoderOf : Model {
  using Model::Model;
  int run() { return this->run_decoder(); }
  int step() { return this->step_decoder(); }
};

// Writes a text's ids, and sets `count` to their number. A text that doesn't fit is an error.
template <class Id>
int write_source(const Format &format, const char *text, size_t size, Arena arena, Id *ids,
                 size_t capacity, size_t &count) {
  const auto id_of = [](const Token &token) { return token.id; };
  const int status = collect(format, {text, size, nullptr, 0}, arena, ids, capacity, count, id_of);
  if (status == GLOWBRIDGE_OUTPUT_TOO_SMALL) return GLOWBRIDGE_TEXT_TOO_LONG;
  return status == 0 && count == 0 ? GLOWBRIDGE_EMPTY_TEXT : status;
}

// Copies audio to the encoder's input, and fills the rest with silence.
inline int write_samples(const float *samples, size_t count, float *input, size_t capacity) {
  constexpr float kLoudest = 100;  // Beyond it, the samples are integers that were not scaled.
  if (count > capacity) return GLOWBRIDGE_AUDIO_TOO_LONG;
  for (size_t index = 0; index < count; ++index) {
    if (!(samples[index] > -kLoudest && samples[index] < kLoudest)) return GLOWBRIDGE_BAD_SAMPLES;
  }
  for (size_t index = 0; index < capacity; ++index) input[index] = index < count ? samples[index] : 0;
  return 0;
}

// Appends the likeliest of `choices`, such as the tokens that name a language.
template <class Network, size_t kCount>
int append_likeliest(Sequence<Network> &sequence, const int32_t (&choices)[kCount]) {
  Logits logits;
  if (const int status = sequence.predict(logits)) return status;
  int32_t best = choices[0];
  for (const int32_t token : choices) {
    if (logits[token] > logits[best]) best = token;
  }
  return sequence.append(best);
}

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_SEQ2SEQ_HPP
