// Classifies one second of speech. A product would compute the features from its microphone; this
// reads them as raw floats from features.bin in QEMU's folder, and takes zeros without that file.
#include <algorithm>
#include <cstdio>
#include <iterator>

#include "kws.hpp"

namespace {

// In the order of MLPerf Tiny's model.
const char *const kWords[] = {"down",  "go",   "left", "no",  "off",     "on",
                              "right", "stop", "up",   "yes", "silence", "unknown"};

kws_bundle::Storage storage;

}  // namespace

extern "C" int firmware_main() {
  kws_bundle::Model model(storage);
  model.reset();

  const auto features = model.FEATURES();
  if (std::FILE *file = std::fopen("features.bin", "rb")) {
    if (std::fread(features.data(), features.size_bytes(), 1, file) != 1) {
      std::printf("features.bin must hold %u floats\n", static_cast<unsigned>(features.size()));
      return 1;
    }
  } else {
    std::puts("there is no features.bin, so the features are all zero");
  }
  if (model.run() != GLOW_SUCCESS) return 1;

  const auto scores = model.SCORES();
  static_assert(decltype(scores)::size() == std::size(kWords), "kWords must list the classes");
  for (size_t word = 0; word < scores.size(); ++word) {
    std::printf("%-8s %.6f\n", kWords[word], static_cast<double>(scores[word]));
  }
  std::printf("heard: %s\n", kWords[std::max_element(scores.begin(), scores.end()) - scores.begin()]);
  return 0;
}
