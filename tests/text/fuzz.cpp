// Gives a tokenizer seeded bytes, with buffers of every size, each allocated to its exact length.
// It also asks for the offsets of pairs, and decodes seeded ids.
#include <cstdio>
#include <cstdlib>
#include <random>
#include <string>
#include <vector>

#include "net.tokenizer.cpp"

namespace {

struct Result {
  int status;
  size_t count;
  std::vector<int32_t> ids;
};

Result encode(const std::vector<char> &text, size_t workspace_size, size_t capacity) {
  std::vector<uint8_t> workspace(workspace_size);
  const glowbridge_memory memory{nullptr, nullptr, nullptr, workspace.data(), workspace.size()};
  Result result{0, 0, std::vector<int32_t>(capacity)};
  result.status =
      net_encode(&memory, text.data(), text.size(), result.ids.data(), capacity, &result.count);
  return result;
}

void require(bool condition, const char *claim) {
  if (condition) return;
  std::printf("not so: %s\n", claim);
  std::exit(1);
}

// Tokenizes the text as a pair with itself.
void check_offsets(const std::vector<char> &text, size_t workspace_size, bool is_enough) {
  std::vector<uint8_t> workspace(workspace_size);
  const glowbridge_memory memory{nullptr, nullptr, nullptr, workspace.data(), workspace.size()};
  std::vector<glowbridge_token> tokens(80 * text.size() + 16);
  size_t count = 0;
  const int status = net_tokenize(&memory, text.data(), text.size(), text.data(), text.size(),
                                  tokens.data(), tokens.size(), &count);
  if (status == GLOWBRIDGE_WORKSPACE_TOO_SMALL && !is_enough) return;
  require(status == 0, "a text that has ids has offsets");
  for (size_t place = 0; place < count; ++place) {
    require(tokens[place].start <= tokens[place].end && tokens[place].end <= text.size(),
            "offsets lie within the text");
  }
}

void check_decoding(std::mt19937 &random) {
  using namespace glowbridge::text;
  std::vector<int32_t> ids;
  for (auto left = random() % 20; left > 0; --left) {
    const auto id = static_cast<int32_t>(random() % net_bundle::kSpellings.size);
    ids.insert(ids.end(), random() % 16 ? 1 : random() % 300, id);
  }
  const glowbridge_writer check = [](void *, const char *text, size_t size) {
    for_each_character(text, size, [](uint32_t character) {
      require(character != Utf8Decoder::kInvalid, "decoded text is UTF-8");
    });
    return 0;
  };
  net_bundle::test_decode(ids.data(), ids.size(), random() % 2, check);
}

}  // namespace

int main(int, char **arguments) {
  const std::vector<std::string> parts{"the",    "e",      " ",      "\n",   "'ll",    "[MASK]",
                                       "<mask>", "<eat>",  "<s",     "café", "\u0301", "\u0323",
                                       "\uFDFA", "\u1100", "\u1161", "한",   "😀",     "7",
                                       "\r",     "\x01",   "\u200d", "\u2581", "<unk>", "<s>"};
  std::mt19937 random(0);
  int accepted = 0;
  for (int round = std::atoi(arguments[1]); round > 0; --round) {
    std::string built;
    for (auto left = random() % 12; left > 0; --left) {
      const std::string part = random() % 4 ? parts[random() % parts.size()] : [&] {
        const auto utf8 =
            glowbridge::text::to_utf8(static_cast<uint32_t>(random() % (1u << random() % 22)));
        return std::string(utf8.begin(), utf8.end());
      }();
      for (auto times = random() % 16 ? 1 : random() % 200; times > 0; --times) built += part;
    }
    if (!built.empty() && random() % 4 == 0)
      built[random() % built.size()] = static_cast<char>(random());
    const std::vector<char> text(built.begin(), built.end());

    const size_t enough = net_encode_workspace_size(text.size());
    const Result whole = encode(text, enough, 40 * text.size() + 8);
    require(whole.status != GLOWBRIDGE_WORKSPACE_TOO_SMALL, "the stated workspace is enough");
    if (whole.status != 0) continue;
    ++accepted;
    const bool is_enough = random() % 2;
    check_offsets(text, is_enough ? enough : random() % 2000, is_enough);
    check_decoding(random);
    const Result tight =
        encode(text, random() % 2 ? enough : random() % 400, random() % (whole.count + 2));
    if (tight.status == GLOWBRIDGE_WORKSPACE_TOO_SMALL) continue;
    require(tight.count == whole.count, "all ids are counted");
    require(tight.status == (tight.ids.size() < whole.count ? GLOWBRIDGE_OUTPUT_TOO_SMALL : 0),
            "a small buffer is reported");
    for (size_t place = 0; place < tight.ids.size(); ++place) {
      require(tight.ids[place] == whole.ids[place], "the ids that fit are written");
    }
  }
  std::printf("%d\n", accepted);
}
