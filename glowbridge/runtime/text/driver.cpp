// Wraps a text function in the signature of a bundle's entry point, so that emulators can call it.
// The mutable region holds the model's tensors, a Request, the texts, the output and the workspace.
// emulated.py defines NAME, HEADER, MUTABLE_SIZE and one CALLS_FUNCTION in front of this file.
#include HEADER

#define JOIN(name, function) name##_##function
#define EXPAND(name, function) JOIN(name, function)
#define BUNDLE(function) EXPAND(NAME, function)

namespace {

struct Request {
  uint32_t text_size, output_size, workspace_size, dropped, count;
  uint32_t first_size;  // of the first text, which the second follows
  int32_t pair_size;    // -1 if there is no second text
};

Request &request_in(uint8_t *mutables) {
  return *reinterpret_cast<Request *>(mutables + MUTABLE_SIZE);
}

}  // namespace

extern "C" int glowbridge_text(uint8_t *weights, uint8_t *mutables, uint8_t *activations) {
  Request &request = request_in(mutables);
  char *const text = reinterpret_cast<char *>(&request + 1);
  char *const output = text + request.text_size;
  uint8_t *const workspace = reinterpret_cast<uint8_t *>(output + request.output_size);
  const glowbridge_memory memory{weights, mutables, activations, workspace, request.workspace_size};
  size_t dropped = 0, count = 0;
  const size_t size = request.first_size;
  [[maybe_unused]] const char *const pair = request.pair_size < 0 ? nullptr : text + size;
  [[maybe_unused]] const size_t pair_size = pair ? static_cast<size_t>(request.pair_size) : 0;
  [[maybe_unused]] float *const floats = reinterpret_cast<float *>(output);
#if defined(CALLS_RUN_TEXT)
  const int status = BUNDLE(run_text)(&memory, text, size, &dropped);
#elif defined(CALLS_RUN_PAIR)
  const int status = BUNDLE(run_pair)(&memory, text, size, pair, pair_size, &dropped);
#elif defined(CALLS_EMBED)
  const int status = BUNDLE(embed)(&memory, text, size, floats, &dropped);
#elif defined(CALLS_CLASSIFY)
  const int status = BUNDLE(classify)(&memory, text, size, pair, pair_size, floats, &dropped);
#else
  const int status = BUNDLE(tag)(&memory, text, size, reinterpret_cast<glowbridge_tag *>(output),
                                 request.output_size / sizeof(glowbridge_tag), &count, &dropped);
#endif
  request.count = static_cast<uint32_t>(count);
  request.dropped = static_cast<uint32_t>(dropped);
  return status;
}

// Returns the size of the workspace that the request needs.
extern "C" int glowbridge_text_step(uint8_t *, uint8_t *mutables, uint8_t *) {
  const Request &request = request_in(mutables);
  const size_t size = BUNDLE(encode_workspace_size)(request.text_size);
  constexpr size_t kMost = 1 << 28;
  return static_cast<int>(size < kMost ? size : kMost);
}

extern "C" void glowbridge_text_reset(const uint8_t *, uint8_t *) {}
