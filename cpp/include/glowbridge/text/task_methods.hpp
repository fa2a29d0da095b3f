// The methods `embed`, `classify` and `tag` of the pybind11 class `Text`. Each takes the bundle's
// C++ `Text` as `loader`, and `check(status, dropped)`, which raises and warns.
#ifndef GLOWBRIDGE_TEXT_TASK_METHODS_HPP
#define GLOWBRIDGE_TEXT_TASK_METHODS_HPP

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <string>
#include <vector>

#include "interface.h"

namespace glowbridge::text::python {

namespace py = pybind11;

template <class Text, class Check>
py::array_t<float> embed(Text &loader, const std::string &text, Check check) {
  py::array_t<float> embedding(static_cast<py::ssize_t>(Text::embedding_size()));
  size_t dropped = 0;
  const int status = loader.embed(text.data(), text.size(), embedding.mutable_data(), dropped);
  check(status, dropped);
  return embedding;
}

template <class Text, class Check>
py::dict classify(Text &loader, const std::string &text, const std::string *pair, Check check) {
  std::vector<float> logits(Text::label_count());
  size_t dropped = 0;
  const int status = loader.classify(text.data(), text.size(), pair ? pair->data() : nullptr,
                                     pair ? pair->size() : 0, logits.data(), dropped);
  check(status, dropped);
  py::dict result;
  for (size_t index = 0; index < logits.size(); ++index) result[Text::label(index)] = logits[index];
  return result;
}

// The offsets count characters if `given` is a str, and else bytes.
template <class Text, class Check>
py::list tag(Text &loader, const py::object &given, const std::string &text, Check check) {
  std::vector<glowbridge_tag> tags(Text::most_tokens());
  size_t count = 0, dropped = 0;
  const int status = loader.tag(text.data(), text.size(), tags.data(), tags.size(), count, dropped);
  check(status, dropped);
  const bool is_str = py::isinstance<py::str>(given);
  std::vector<size_t> index{0};
  for (const char byte : text) index.push_back(index.back() + (!is_str || (byte & 0xC0) != 0x80));
  py::list result;
  tags.resize(count);
  for (const glowbridge_tag &each : tags)
    result.append(py::make_tuple(Text::label(each.label), index[each.start], index[each.end]));
  return result;
}

}  // namespace glowbridge::text::python

#endif  // GLOWBRIDGE_TEXT_TASK_METHODS_HPP
