// Wraps a text function in the signature of a bundle's entry point, so that emulators can call it.
// The mutable region holds the model's tensors, a Request, the text, the output and the workspace.
// emulated.py defines NAME, HEADER, MUTABLE_SIZE and GENERATES in front of this file.
#include HEADER

#include "glowbridge_text_buffer.hpp"

#define JOIN(name, function) name##_##function
#define EXPAND(name, function) JOIN(name, function)
#define BUNDLE(function) EXPAND(NAME, function)

namespace {

struct Request {
  glowbridge_decoding decoding;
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
#if GENERATES
  glowbridge::TextBuffer buffer(output, request.output_size);
  const glowbridge_writer writer = [](void *user, const char *character, size_t size) {
    return (*static_cast<glowbridge::TextBuffer *>(user))(character, size);
  };
  return BUNDLE(generate)(&memory, text, request.text_size, &request.decoding, writer, &buffer);
#else
  size_t dropped = 0;
  const int status = BUNDLE(run_text)(&memory, text, request.text_size, &dropped);
  request.dropped = static_cast<uint32_t>(dropped);
  return status;
#endif
}

// Returns the size of the workspace that the request needs.
extern "C" int glowbridge_text_step(uint8_t *, uint8_t *mutables, uint8_t *) {
  const Request &request = request_in(mutables);
#if GENERATES
  const size_t size = BUNDLE(generate_workspace_size)(request.text_size, &request.decoding);
#else
  const size_t size = BUNDLE(encode_workspace_size)(request.text_size);
#endif
  constexpr size_t kMost = 1 << 28;
  return static_cast<int>(size < kMost ? size : kMost);
}

extern "C" void glowbridge_text_reset(const uint8_t *, uint8_t *) {}
