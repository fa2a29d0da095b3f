// Follows a generated tokenizer and its spellings, and lets Python call what has no C function.
#include "glowbridge_text_detokenize.hpp"

namespace glowbridge::text::net_bundle {

static uint8_t workspace[1 << 24];

extern "C" int test_decode(const int32_t *ids, size_t count, bool starts_text,
                           glowbridge_writer writer) {
  Speller speller(kSpellings, starts_text && kSpaced, writer, nullptr);
  for (size_t place = 0; place < count; ++place) speller(ids[place]);
  return speller.finish();
}

extern "C" int test_spans(const Span *spans, size_t count, bool starts_text,
                          int (*receive)(int32_t)) {
  Tokens tokens(&receive);
  auto each = [&](SpanReader &read) {
    for (size_t place = 0; place < count; ++place) read(spans[place]);
  };
  span_tokenizer(Input(&each, starts_text), {workspace, sizeof workspace}, tokens);
  return tokens.status();
}

extern "C" int test_truncate(const Span *texts, size_t most, Side side, size_t *dropped,
                             int (*receive)(int32_t)) {
  return for_each_token(format, {texts[0].text, texts[0].size, texts[1].text, texts[1].size},
                        {most, side}, {workspace, sizeof workspace}, *dropped,
                        [&](const Token &token) { return receive(token.id); });
}

}  // namespace glowbridge::text::net_bundle
