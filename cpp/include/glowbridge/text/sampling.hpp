// Chooses a token from a model's scores, without sorting them and so with no memory.
#ifndef GLOWBRIDGE_TEXT_SAMPLING_HPP
#define GLOWBRIDGE_TEXT_SAMPLING_HPP

#include "maths.hpp"

namespace glowbridge::text {

// What a model says of each token that may come next.
struct Scores {
  const float *values;
  int32_t size;
  bool probabilities;  // and not logits

  float logit(int32_t token) const {
    return probabilities ? logarithm(values[token]) : values[token];
  }

  // The first of equals.
  int32_t likeliest() const {
    int32_t best = 0;
    for (int32_t token = 1; token < size; ++token) {
      if (values[token] > values[best]) best = token;
    }
    return best;
  }
};

// The softmax of some scores at a temperature, not yet divided by its sum.
class Weights {
 public:
  Weights(Scores scores, float temperature)
      : scores_(scores), top_(scores.logit(scores.likeliest())), temperature_(temperature) {}

  float logarithm_of(int32_t token) const { return (scores_.logit(token) - top_) / temperature_; }
  float operator[](int32_t token) const { return exponential(logarithm_of(token)); }

  // Of the tokens that score at least `floor`.
  float sum(float floor = -kInfinity) const {
    Sum sum;
    for (int32_t token = 0; token < scores_.size; ++token) {
      if (scores_.values[token] >= floor) sum.add((*this)[token]);
    }
    return sum.value();
  }

 private:
  Scores scores_;
  float top_, temperature_;
};

// The largest float for which `enough` holds, given that it holds for all smaller ones too.
template <class Enough>
float highest_floor(Enough enough) {
  constexpr uint32_t kSign = 0x80000000;
  const auto value_of = [](uint32_t rank) {
    return same_bits<float>(rank & kSign ? rank ^ kSign : ~rank);
  };
  uint32_t low = ~same_bits<uint32_t>(-kInfinity), high = same_bits<uint32_t>(kInfinity) ^ kSign;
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

// Applies the temperature, then top-k, then top-p. Tokens that tie with the last one kept stay too.
inline int32_t choose(Scores scores, const glowbridge_decoding &decoding, Random &random) {
  if (decoding.temperature == 0) return scores.likeliest();
  const Weights weights(scores, decoding.temperature);
  float floor = -kInfinity;
  if (decoding.top_k != 0) {
    floor = highest_floor([&](float candidate) {
      uint32_t count = 0;
      for (int32_t token = 0; token < scores.size; ++token)
        count += scores.values[token] >= candidate;
      return count >= decoding.top_k;
    });
  }
  if (decoding.top_p < 1) {
    const float wanted = decoding.top_p * weights.sum(floor);
    floor = highest_floor(
        [&](float candidate) { return candidate <= floor || weights.sum(candidate) >= wanted; });
  }
  const float drawn = random.uniform() * weights.sum(floor);
  Sum passed;
  for (int32_t token = 0; token < scores.size; ++token) {
    if (scores.values[token] >= floor) passed.add(weights[token]);
    if (passed.value() > drawn) return token;
  }
  return scores.likeliest();
}

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_SAMPLING_HPP
