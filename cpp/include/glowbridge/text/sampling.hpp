// Chooses the next token from a model's scores: greedily, or by temperature, top-k and top-p
// sampling. It searches for thresholds in place of sorting, and so needs no workspace.
#ifndef GLOWBRIDGE_TEXT_SAMPLING_HPP
#define GLOWBRIDGE_TEXT_SAMPLING_HPP

#include "maths.hpp"

namespace glowbridge::text {

// A view of the model's score for each token that may come next.
struct Scores {
  const float *values;
  int32_t size;
  bool probabilities;  // whether the values are probabilities, and not logits

  float logit(int32_t token) const {
    return probabilities ? logarithm(values[token]) : values[token];
  }

  // Returns the token with the highest score, or the first of them on a tie.
  int32_t argmax() const {
    int32_t best = 0;
    for (int32_t token = 1; token < size; ++token) {
      if (values[token] > values[best]) best = token;
    }
    return best;
  }
};

// The unnormalized softmax of the scores at a temperature, computed on demand.
class Softmax {
 public:
  Softmax(Scores scores, float temperature)
      : scores_(scores), top_(scores.logit(scores.argmax())), temperature_(temperature) {}

  float logarithm_of(int32_t token) const { return (scores_.logit(token) - top_) / temperature_; }
  float operator[](int32_t token) const { return exponential(logarithm_of(token)); }

  // Returns the total weight of the tokens that score at least `floor`.
  float sum(float floor = -kInfinity) const {
    KahanSum sum;
    for (int32_t token = 0; token < scores_.size; ++token) {
      if (scores_.values[token] >= floor) sum.add((*this)[token]);
    }
    return sum.value();
  }

 private:
  Scores scores_;
  float top_, temperature_;
};

// Returns the largest float for which `enough` is true. It must be true for all smaller ones too.
// This is a binary search over the floats' bit patterns, mapped to integers of the same order.
template <class Enough>
float highest_threshold(Enough enough) {
  constexpr uint32_t kSign = 0x80000000;
  const auto value_of = [](uint32_t rank) {
    return bit_cast<float>(rank & kSign ? rank ^ kSign : ~rank);
  };
  uint32_t low = ~bit_cast<uint32_t>(-kInfinity), high = bit_cast<uint32_t>(kInfinity) ^ kSign;
  while (low < high) {
    const uint32_t middle = high - (high - low) / 2;
    if (enough(value_of(middle))) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return value_of(low);
}

// Returns the next token. It applies the temperature, then top-k, then top-p. Tokens that tie with
// the last one kept are kept too.
inline int32_t choose(Scores scores, const glowbridge_decoding &decoding, Random &random) {
  if (decoding.temperature == 0) return scores.argmax();
  const Softmax weights(scores, decoding.temperature);
  float floor = -kInfinity;
  if (decoding.top_k != 0) {
    floor = highest_threshold([&](float candidate) {
      uint32_t count = 0;
      for (int32_t token = 0; token < scores.size; ++token)
        count += scores.values[token] >= candidate;
      return count >= decoding.top_k;
    });
  }
  if (decoding.top_p < 1) {
    const float wanted = decoding.top_p * weights.sum(floor);
    floor = highest_threshold(
        [&](float candidate) { return candidate <= floor || weights.sum(candidate) >= wanted; });
  }
  const float drawn = random.uniform() * weights.sum(floor);
  KahanSum passed;
  for (int32_t token = 0; token < scores.size; ++token) {
    if (scores.values[token] >= floor) passed.add(weights[token]);
    if (passed.value() > drawn) return token;
  }
  return scores.argmax();
}

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_SAMPLING_HPP
