// Wraps a text function in the signature of a bundle's entry point, so that emulators can call it.
// The mutable region holds the model's tensors, a Request, the text, the output and the workspace.
// emulated.py defines NAME, HEADER and MUTABLE_SIZE in front of this file.
#include HEADER

#define JOIN(name, function) name##_##function
#define EXPAND(name, function) JOIN(name, function)
#define BUNDLE(function) EXPAND(NAME, function)

namespace {

struct Request {
  uint32_t text_size, output_size, workspace_size, dropped;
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
  size_t dropped = 0;
  const int status = BUNDLE(run_text)(&memory, text, request.text_size, &dropped);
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
