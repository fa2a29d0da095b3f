// Continues a prompt with the character model in models/char_lstm, one likeliest character at a
// time. The model keeps what it has read in its state, which each step() carries forward.

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <iterator>
#include <string_view>

#include "char_lstm.hpp"

namespace {

using char_lstm_bundle::Model;

constexpr int kNewCharacters = 60;
constexpr std::string_view kVocabulary[] = {
#include "vocabulary.inc"
};

char_lstm_bundle::Storage storage;

[[noreturn]] void fail(std::string_view reason) {
  std::cerr << "complete: " << reason << '\n';
  std::exit(EXIT_FAILURE);
}

void feed(Model& model, std::string_view character) {
  const auto entry = std::find(std::begin(kVocabulary), std::end(kVocabulary), character);
  if (entry == std::end(kVocabulary)) fail("the model knows only printable ASCII and the newline");
  model.tokens()[0] = entry - kVocabulary;
  if (model.step() != GLOW_SUCCESS) fail("the bundle does not match the vocabulary");
}

std::string_view likeliest_character(Model& model) {
  const auto logits = model.logits();
  return kVocabulary[std::max_element(logits.begin(), logits.end()) - logits.begin()];
}

}  // namespace

int main(int argc, char** argv) {
  const std::string_view prompt = argc == 2 ? argv[1] : "";
  if (prompt.empty()) fail("give one prompt, such as: complete \"When an exception\"");
  if (!Model::supported()) fail("the bundle was compiled for another CPU");

  Model model(storage);
  model.reset();
  for (const char& character : prompt) feed(model, {&character, 1});

  std::cout << prompt;
  for (int count = 0; count < kNewCharacters; ++count) {
    const std::string_view character = likeliest_character(model);
    std::cout << character;
    feed(model, character);
  }
  std::cout << '\n';
}
