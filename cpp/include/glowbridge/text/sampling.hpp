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
};

// A view of logits or log probabilities, which decoding changes in place.
struct Logits {
  static constexpr int32_t kRun = 32;  // how many scores a vectorized loop takes

  float *values;
  int32_t size;

  float &operator[](int32_t token) const { return values[token]; }

  // Calls `visit(token)` in order on the tokens whose scores are `wanted`, until it returns false.
  // Few are wanted as a rule, so a loop that compilers vectorize first tests a run of them. A visit
  // may make `wanted` stricter.
  template <class Wanted, class Visit>
  void for_each(Wanted wanted, Visit visit) const {
    for (int32_t first = 0; first < size; first += kRun) {
      const float *const run = values + first;
      const int32_t length = size - first < kRun ? size - first : kRun;
      if (length == kRun) {
        int32_t count = 0;
        for (int32_t place = 0; place < kRun; ++place) count += wanted(run[place]);
        if (count == 0) continue;
      }
      for (int32_t place = 0; place < length; ++place) {
        if (wanted(run[place]) && !visit(first + place)) return;
      }
    }
  }

  template <class Visit>
  void for_each_at_least(float floor, Visit visit) const {
    for_each([floor](float score) { return score >= floor; }, visit);
  }

  // Returns the token with the highest score, or the first of them on a tie.
  int32_t argmax() const {
    int32_t best = 0;
    for_each([&](float score) { return score > values[best]; },
             [&](int32_t token) {
               best = token;
               return true;
             });
    return best;
  }

  void log_softmax() const;
};

// The scores are an output in the mutable region, which the next call writes again.
inline Logits logits_in_place(Scores scores) {
  const Logits logits{const_cast<float *>(scores.values), scores.size};
  for (int32_t token = 0; scores.probabilities && token < logits.size; ++token)
    logits[token] = logarithm(logits[token]);
  return logits;
}

// The unnormalized softmax of the logits at a temperature, computed on demand.
class Softmax {
 public:
  Softmax(Logits logits, float temperature)
      : logits_(logits), top_(logits[logits.argmax()]), temperature_(temperature) {}

  float operator[](int32_t token) const {
    return exponential((logits_[token] - top_) / temperature_);
  }

  // Returns the total weight of the tokens that score at least `floor`.
  float sum(float floor = -kInfinity) const {
    KahanSum sum;
    logits_.for_each_at_least(floor, [&](int32_t token) {
      sum.add((*this)[token]);
      return true;
    });
    return sum.value();
  }

  // Returns the logit of a token that is `share` times as likely as the likeliest.
  float logit_at(float share) const { return top_ + temperature_ * logarithm(share); }

 private:
  Logits logits_;
  float top_, temperature_;
};

inline void Logits::log_softmax() const {
  const float top = values[argmax()];
  const int32_t whole = size - size % kRun;
  // Each place in a run has a sum of its own, so that compilers can vectorize the loop.
  float sums[kRun] = {};
  for (const float *run = values; run != values + whole; run += kRun) {
    for (int32_t place = 0; place < kRun; ++place) sums[place] += exponential(run[place] - top);
  }
  KahanSum sum;
  for (const float part : sums) sum.add(part);
  for (int32_t token = whole; token < size; ++token) sum.add(exponential(values[token] - top));
  const float log_sum = logarithm(sum.value());
  for (int32_t token = 0; token < size; ++token) values[token] = values[token] - top - log_sum;
}

// Keeps the items with the highest `kScore` that it is offered, sorted, in the caller's array.
template <class Item, float Item::*kScore>
class Ranking {
 public:
  Ranking(Item *items, size_t capacity) : items_(items), capacity_(capacity) {}

  size_t size() const { return size_; }
  const Item &operator[](size_t rank) const { return items_[rank]; }
  void clear() { size_ = 0; }

  // Returns the score that an item must exceed to be kept.
  float floor() const {
    return size_ != 0 && size_ == capacity_ ? items_[size_ - 1].*kScore : -kInfinity;
  }

  // Returns the item's rank, which is the capacity if it isn't kept. It goes after its equals.
  size_t offer(Item item) {
    size_t rank = size_;
    if (size_ < capacity_) ++size_;
    for (; rank > 0 && item.*kScore > items_[rank - 1].*kScore; --rank) {
      if (rank < size_) items_[rank] = items_[rank - 1];
    }
    if (rank < size_) items_[rank] = item;
    return rank;
  }

 private:
  Item *items_;
  size_t capacity_, size_ = 0;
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

// Returns the next token. It applies the temperature, then top-k, top-p and min-p. Tokens that tie
// with the last one kept are kept too.
inline int32_t choose(Logits logits, const glowbridge_decoding &decoding, Random &random) {
  if (decoding.temperature == 0) return logits.argmax();
  const Softmax weights(logits, decoding.temperature);
  float floor = -kInfinity;
  if (decoding.top_k != 0) {
    floor = highest_threshold([&](float candidate) {
      uint32_t count = 0;
      logits.for_each_at_least(candidate, [&](int32_t) { return ++count < decoding.top_k; });
      return count >= decoding.top_k;
    });
  }
  if (decoding.top_p < 1) {
    const float wanted = decoding.top_p * weights.sum(floor);
    floor = highest_threshold(
        [&](float candidate) { return candidate <= floor || weights.sum(candidate) >= wanted; });
  }
  if (const float least = weights.logit_at(decoding.min_p); least > floor) floor = least;
  const float drawn = random.uniform() * weights.sum(floor);
  KahanSum passed;
  int32_t chosen = -1;
  logits.for_each_at_least(floor, [&](int32_t token) {
    passed.add(weights[token]);
    if (passed.value() > drawn) chosen = token;
    return chosen < 0;
  });
  return chosen < 0 ? logits.argmax() : chosen;
}

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_SAMPLING_HPP
