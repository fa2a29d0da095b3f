// Changes a model's scores before a token is chosen: penalties, bans and forced tokens. These are
// the logits processors of Hugging Face transformers, and they apply in the same order.
#ifndef GLOWBRIDGE_TEXT_RULES_HPP
#define GLOWBRIDGE_TEXT_RULES_HPP

#include "sampling.hpp"

namespace glowbridge::text {

// A view of token ids.
struct Ids {
  const int32_t *first;
  size_t size;

  const int32_t *begin() const { return first; }
  const int32_t *end() const { return first + size; }

  bool contains(int32_t token) const {
    for (const int32_t id : *this) {
      if (id == token) return true;
    }
    return false;
  }

  bool ends_with(Ids suffix) const {
    if (suffix.size > size) return false;
    for (size_t place = 0; place < suffix.size; ++place) {
      if (first[size - suffix.size + place] != suffix.first[place]) return false;
    }
    return true;
  }
};

// The part of a model's generation config that is fixed when it is compiled.
struct Rules {
  Ids end_tokens;
  size_t min_length, max_length;  // of the whole sequence, prompt included; 0 for no limit
  Ids forced_first;               // the tokens that may follow a prompt of one token
  Ids forced_last;                // the tokens that may come last, if the limit is reached
  Ids suppressed, suppressed_first;
  // Each bias is a count, that many tokens, the token that it adds to after those, and the bits of
  // the float that it adds.
  Ids biases;
  bool biases_read_history;
  bool renormalizes;  // whether beam search takes another log-softmax afterwards
};

// Applies a model's rules and a caller's settings to the scores of one generated text.
class LogitsProcessor {
 public:
  static bool reads_history(const Rules &rules, const glowbridge_decoding &decoding) {
    return penalizes(decoding) || decoding.no_repeat_ngram_size != 0 || rules.biases_read_history;
  }

  // Returns the size of the scratch memory: a bit for each token, for the repetition penalty.
  static size_t scratch_size(const glowbridge_decoding &decoding, size_t vocabulary) {
    return penalizes(decoding) ? (vocabulary + 7) / 8 : 0;
  }

  // Returns the most new tokens after a prompt of this length.
  static size_t limit(const Rules &rules, const glowbridge_decoding &decoding, size_t prompt) {
    if (decoding.max_tokens != GLOWBRIDGE_AS_CONFIGURED || rules.max_length == 0)
      return decoding.max_tokens;
    return rules.max_length > prompt ? rules.max_length - prompt : GLOWBRIDGE_DEFAULT_MAX_TOKENS;
  }

  LogitsProcessor(const Rules &rules, const glowbridge_decoding &decoding, size_t prompt,
                  uint8_t *scratch)
      : rules_(rules), decoding_(decoding), prompt_(prompt), seen_(scratch) {}

  size_t limit() const { return limit(rules_, decoding_, prompt_); }

  // Returns the tokens that end the text. A caller's own stop token replaces all of the model's.
  Ids end_tokens() const {
    if (decoding_.stop_token < 0) return {nullptr, 0};
    const bool is_default =
        rules_.end_tokens.size && decoding_.stop_token == *rules_.end_tokens.first;
    return is_default ? rules_.end_tokens : Ids{&decoding_.stop_token, 1};
  }

  // `history` is the whole sequence so far. Unless `reads_history`, only its size is used.
  void operator()(Logits logits, Ids history) const {
    const size_t generated = history.size - prompt_;
    add_biases(logits, history);
    if (penalizes(decoding_)) penalize_repeats(logits, history);
    if (decoding_.no_repeat_ngram_size != 0) ban_repeated_ngrams(logits, history);
    if (decoding_.min_tokens == GLOWBRIDGE_AS_CONFIGURED ? history.size < rules_.min_length
                                                         : generated < decoding_.min_tokens) {
      ban(logits, end_tokens());
    }
    if (history.size == 1) force(logits, rules_.forced_first);
    if (generated + 1 == limit()) force(logits, rules_.forced_last);
    ban(logits, rules_.suppressed);
    const size_t first_free = prompt_ == 1 && rules_.forced_first.size != 0 ? 1 : 0;
    if (generated == first_free) ban(logits, rules_.suppressed_first);
    ban(logits, {decoding_.banned_tokens, decoding_.banned_count});
  }

 private:
  static bool penalizes(const glowbridge_decoding &decoding) {
    return decoding.repetition_penalty != 0 && decoding.repetition_penalty != 1;
  }

  static void ban(Logits logits, Ids tokens) {
    for (const int32_t token : tokens) {
      if (token < logits.size) logits[token] = -kInfinity;  // A caller's stop token may be any id.
    }
  }

  static void force(Logits logits, Ids tokens) {
    if (tokens.size == 0) return;
    for (int32_t token = 0; token < logits.size; ++token) logits[token] = -kInfinity;
    for (const int32_t token : tokens) logits[token] = 0;
  }

  void add_biases(Logits logits, Ids history) const {
    for (const int32_t *bias = rules_.biases.begin(); bias != rules_.biases.end();) {
      const Ids prefix{bias + 1, static_cast<size_t>(*bias)};
      bias = prefix.end();
      if (history.ends_with(prefix)) logits[bias[0]] += bit_cast<float>(bias[1]);
      bias += 2;
    }
  }

  // A token is penalized once, however often it has appeared.
  void penalize_repeats(Logits logits, Ids history) const {
    const float penalty = decoding_.repetition_penalty;
    for (const int32_t token : history) seen_[token / 8] = 0;
    for (const int32_t token : history) {
      const uint8_t bit = static_cast<uint8_t>(1 << token % 8);
      if (seen_[token / 8] & bit) continue;
      seen_[token / 8] |= bit;
      logits[token] = logits[token] < 0 ? logits[token] * penalty : logits[token] / penalty;
    }
  }

  void ban_repeated_ngrams(Logits logits, Ids history) const {
    const size_t prefix = decoding_.no_repeat_ngram_size - 1;
    for (size_t last = prefix; last < history.size; ++last) {
      if (history.ends_with({history.first + last - prefix, prefix}))
        logits[history.first[last]] = -kInfinity;
    }
  }

  const Rules &rules_;
  const glowbridge_decoding &decoding_;
  size_t prompt_;
  uint8_t *seen_;
};

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_RULES_HPP
