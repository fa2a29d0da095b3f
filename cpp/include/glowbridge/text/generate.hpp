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
#include "detokenize.hpp"

namespace glowbridge::text {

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
