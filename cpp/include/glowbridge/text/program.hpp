// Input and output for a text bundle's command-line program, NAME.main.cpp.
#ifndef GLOWBRIDGE_TEXT_PROGRAM_HPP
#define GLOWBRIDGE_TEXT_PROGRAM_HPP

#include <iostream>
#include <string>

#include "hosted.hpp"

namespace glowbridge::text::program {

template <class Tensor>
void print_values(Tensor tensor) {
  std::cout.precision(9);  // enough to read the same float back
  for (size_t index = 0; index < tensor.size(); ++index)
    std::cout << (index ? " " : "") << +tensor[index];
}

// Reads a line of standard input without its ending. Returns false if there is none.
inline bool read_line(std::string &line) {
  if (!std::getline(std::cin, line)) return false;
  if (!line.empty() && line.back() == '\r') line.pop_back();
  return true;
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
  for (std::string line; read_line(line);) {
    ++number;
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
