// The parts of NAME.main.cpp for a bundle that reads texts, and doesn't generate.
#ifndef GLOWBRIDGE_TEXT_ENCODER_PROGRAM_HPP
#define GLOWBRIDGE_TEXT_ENCODER_PROGRAM_HPP

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "program.hpp"

namespace glowbridge::text::program {

// Sets `pairs` if the command line has --pairs. If it is wrong, prints the usage and returns false.
inline bool read_pairs_flag(int count, char **arguments, bool takes_pairs, bool &pairs) {
  pairs = takes_pairs && count == 2 && arguments[1] == std::string("--pairs");
  if (count == 1 || pairs) return true;
  std::cerr << "usage: " << arguments[0] << (takes_pairs ? " [--pairs]" : "") << " < TEXTS\n";
  if (takes_pairs) std::cerr << "With --pairs, a tab separates the two texts of a line.\n";
  return false;
}

// A line of input. `pair` is null unless pairs were asked for and the line has a tab.
struct Line {
  Line(const std::string &line, bool pairs) : text(line.data()), size(line.size()) {
    const size_t tab = line.find('\t');
    if (!pairs || tab == std::string::npos) return;
    pair = text + tab + 1;
    pair_size = size - tab - 1;
    size = tab;
  }

  const char *text, *pair = nullptr;
  size_t size, pair_size = 0;
};

// Prints the elements of a tensor that has run-time lengths, up to those lengths.
template <class Tensor>
void print_open_values(Tensor tensor) {
  std::vector<double> values(tensor.count());
  tensor.copy_to(values.data(), values.size());
  print_values(values);
}

// Prints each label with its logit, the highest first.
inline void print_classes(const std::vector<float> &logits, const char *(*label)(size_t)) {
  std::vector<size_t> order(logits.size());
  std::iota(order.begin(), order.end(), size_t{0});
  const auto rank = [&](size_t index) { return std::fmax(logits[index], -INFINITY); };  // no NaN
  std::stable_sort(order.begin(), order.end(), [&](size_t a, size_t b) { return rank(a) > rank(b); });
  std::cout.precision(9);
  for (const size_t &index : order)
    std::cout << (&index == order.data() ? "" : "\t") << label(index) << ' ' << logits[index];
}

inline void print_tags(const glowbridge_tag *tags, size_t count, const char *(*label)(size_t)) {
  for (const glowbridge_tag *tag = tags; tag != tags + count; ++tag)
    std::cout << (tag == tags ? "" : "\t") << label(tag->label) << ' ' << tag->start << ' '
              << tag->end;
}

}  // namespace glowbridge::text::program

#endif  // GLOWBRIDGE_TEXT_ENCODER_PROGRAM_HPP
