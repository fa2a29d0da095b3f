// Flag parsing, input and output for a text bundle's command-line program, NAME.main.cpp.
#ifndef GLOWBRIDGE_TEXT_PROGRAM_HPP
#define GLOWBRIDGE_TEXT_PROGRAM_HPP

#include <iostream>
#include <sstream>
#include <string>

#include "hosted.hpp"

namespace glowbridge::text::program {

// Parses all of `text` as a number. A negative one is refused if `Number` is unsigned.
template <class Number>
bool read_number(const std::string &text, Number &number) {
  std::istringstream stream(text);
  return stream >> number && stream.eof() && (text[0] != '-' || number < Number{1});
}

inline bool read_flag(const std::string &flag, const std::string &value,
                      glowbridge_decoding &decoding) {
  if (flag == "--max-tokens") return read_number(value, decoding.max_tokens);
  if (flag == "--temperature") return read_number(value, decoding.temperature);
  if (flag == "--top-k") return read_number(value, decoding.top_k);
  if (flag == "--top-p") return read_number(value, decoding.top_p);
  if (flag == "--seed") return read_number(value, decoding.seed);
  if (flag == "--beams") return read_number(value, decoding.beams);
  if (flag == "--length-penalty") return read_number(value, decoding.length_penalty);
  return false;
}

// Parses the command line into `decoding`. If it is wrong, prints the usage and returns false.
inline bool read_flags(int count, char **arguments, glowbridge_decoding &decoding) {
  bool has_temperature = false;
  for (int index = 1; index < count; index += 2) {
    if (index + 1 == count || !read_flag(arguments[index], arguments[index + 1], decoding)) {
      std::cerr << "error: can't read " << arguments[index] << " and its value\n"
                << "usage: " << arguments[0] << " [--max-tokens N] [--temperature T] [--top-k K] "
                << "[--top-p P] [--seed N] [--beams N] [--length-penalty X] < PROMPTS\n";
      return false;
    }
    has_temperature |= arguments[index] == std::string("--temperature");
  }
  if (!has_temperature) decoding.temperature = implied_temperature(decoding);
  return true;
}

inline int print_character(const char *character, size_t size) {
  std::cout.write(character, static_cast<std::streamsize>(size)).flush();
  return 0;
}

template <class Tensor>
void print_values(Tensor tensor) {
  std::cout.precision(9);  // enough to read the same float back
  for (size_t index = 0; index < tensor.size(); ++index)
    std::cout << (index ? " " : "") << +tensor[index];
}

// Calls `handle(line)` on each line of standard input, and returns the exit status. A line that
// fails is reported on standard error, and still ends a line of output.
template <class Handle>
int for_each_line(bool supported, Handle handle) {
  if (!supported) {
    std::cerr << "error: the bundle was compiled for another CPU\n";
    return 1;
  }
  bool failed = false;
  size_t number = 0;
  for (std::string line; std::getline(std::cin, line);) {
    ++number;
    if (!line.empty() && line.back() == '\r') line.pop_back();
    if (const int status = handle(line)) {
      std::cerr << "error: line " << number << ": " << glowbridge_describe(status) << '\n';
      failed = true;
    }
    std::cout << std::endl;
  }
  return failed || !std::cout ? 1 : 0;
}

}  // namespace glowbridge::text::program

#endif  // GLOWBRIDGE_TEXT_PROGRAM_HPP
