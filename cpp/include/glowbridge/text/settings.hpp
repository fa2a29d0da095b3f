// Decoding settings that are given by name, to a bundle's program or its Python module. This header
// uses the heap.
#ifndef GLOWBRIDGE_TEXT_SETTINGS_HPP
#define GLOWBRIDGE_TEXT_SETTINGS_HPP

#include <string>
#include <vector>

#include "interface.h"

namespace glowbridge::text {

class Settings {
 public:
  explicit Settings(const glowbridge_decoding &defaults) : decoding_(defaults) {}

  // Has `read(value)` fill in the setting with this Python name. Returns false if there is no such
  // setting, or if `read` does.
  template <class Read>
  bool set(const std::string &name, Read read) {
    glowbridge_decoding &how = decoding_;
    if (name == "max_tokens") return read(how.max_tokens);
    if (name == "min_tokens") return read(how.min_tokens);
    if (name == "ignore_end") return read(ignores_end_);
    if (name == "banned_tokens") return read(banned_);
    if (name == "repetition_penalty")
      return read(how.repetition_penalty) && how.repetition_penalty > 0;
    if (name == "no_repeat_ngram_size") return read(how.no_repeat_ngram_size);
    if (name == "temperature") return has_temperature_ = read(how.temperature);
    if (name == "top_k") return read(how.top_k) && samples_if(how.top_k != 0);
    if (name == "top_p") return read(how.top_p) && samples_if(how.top_p != 1);
    if (name == "min_p") return read(how.min_p) && samples_if(how.min_p != 0);
    if (name == "seed") return read(how.seed);
    if (name == "beams") return has_beams_ = read(how.beams);
    if (name == "length_penalty") return read(how.length_penalty);
    if (name == "early_stopping")
      return choose(read, {"never", "false", "true"}, how.early_stopping);
    if (name == "refill_beams") return choose(read, {"false", "true"}, how.refill_beams);
    return false;
  }

  // Returns the settings, which point into this object. Whichever of sampling and beam search was
  // asked for replaces the other as the model's default.
  glowbridge_decoding decoding() const {
    glowbridge_decoding how = decoding_;
    if (!has_temperature_ && samples_ && how.temperature == 0) how.temperature = 1;
    if (!has_temperature_ && !samples_ && how.beams > 1) how.temperature = 0;
    if (!has_beams_ && how.temperature > 0) how.beams = 1;
    if (ignores_end_) how.stop_token = -1;
    how.banned_tokens = banned_.data();
    how.banned_count = banned_.size();
    return how;
  }

 private:
  bool samples_if(bool asked) {
    samples_ |= asked;
    return true;
  }

  // Reads one of `words`, and sets `index` to its place among them.
  template <class Read>
  static bool choose(Read read, const std::vector<std::string> &words, uint32_t &index) {
    std::string word;
    if (!read(word)) return false;
    for (index = 0; index < words.size(); ++index) {
      if (words[index] == word) return true;
    }
    return false;
  }

  glowbridge_decoding decoding_;
  std::vector<int32_t> banned_;
  bool ignores_end_ = false, has_temperature_ = false, has_beams_ = false, samples_ = false;
};

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_SETTINGS_HPP
