// Wraps the functions of a bundle that generates, as driver.cpp wraps the others. The mutable
// region holds the model's tensors, a Request, its ids, messages and text, the output and the
// workspace. Each part starts at a multiple of 8 bytes. Beside the macros of driver.cpp, EXTENDED
// says that the bundle has more than `generate`, and CHATS that it has a chat template.
#include HEADER

#include "glowbridge_text_buffer.hpp"

#define JOIN(name, function) name##_##function
#define EXPAND(name, function) JOIN(name, function)
#define BUNDLE(function) EXPAND(NAME, function)

namespace {

enum Function : uint32_t { kGenerate, kNextTokens, kDecode, kChat, kEncodeChat };

struct Request {
  uint32_t function;
  uint32_t argument;     // the function's count or flag; it is replaced by the count of results
  uint8_t settings[56];  // the numbers in a glowbridge_decoding
  uint32_t id_count, message_count, text_size, output_size, workspace_size, padding;
};

// The contents lie end to end in the text. The spare bytes make room for a glowbridge_message.
struct Message {
  uint32_t role, size;
  uint8_t spare[24];
};

struct Call {
  explicit Call(uint8_t *mutables)
      : next(mutables + MUTABLE_SIZE),
        request(*take<Request>(1)),
        ids(take<int32_t>(request.id_count)),
        messages(take<Message>(request.message_count)),
        text(take<char>(request.text_size)),
        output(take<char>(request.output_size)),
        buffer(output, request.output_size) {
#if EXTENDED
    __builtin_memcpy(&decoding, request.settings, sizeof request.settings);
    decoding.banned_tokens = ids;
    decoding.banned_count = request.id_count;
#else
    __builtin_memcpy(&decoding, request.settings, sizeof decoding);
#endif
  }

  template <class T>
  T *take(size_t count) {
    void *const part = next;
    next += (count * sizeof(T) + 7) / 8 * 8;
    return static_cast<T *>(part);
  }

  uint8_t *next;
  Request &request;
  int32_t *ids;
  Message *messages;
  char *text, *output;
  glowbridge::TextBuffer buffer;
  glowbridge_decoding decoding;
};

int write(void *user, const char *character, size_t size) {
  return static_cast<Call *>(user)->buffer(character, size);
}

#if CHATS
int chat(Call &call, glowbridge_memory memory) {
  Request &request = call.request;
  auto *const messages = static_cast<glowbridge_message *>(static_cast<void *>(call.messages));
  const char *content = call.text;
  for (size_t index = 0; index < request.message_count; ++index) {
    uint32_t header[2];
    __builtin_memcpy(header, call.messages + index, sizeof header);
    const glowbridge_message message{header[0], content, header[1]};
    __builtin_memcpy(messages + index, &message, sizeof message);
    content += message.size;
  }
  if (request.function == kEncodeChat) {
    size_t total = 0;
    auto *const ids = static_cast<int32_t *>(static_cast<void *>(call.output));
    const int status = BUNDLE(encode_chat)(&memory, messages, request.message_count, ids,
                                           request.output_size / sizeof *ids, &total);
    request.argument = static_cast<uint32_t>(total);
    return status;
  }
  auto *const conversation = call.take<BUNDLE(conversation)>(1);
  __builtin_memset(conversation, 0, sizeof *conversation);
  memory.workspace_size -= static_cast<size_t>(call.next - memory.workspace);
  memory.workspace = call.next;
  return BUNDLE(chat)(&memory, conversation, messages, request.message_count, &call.decoding, write,
                      &call);
}
#endif

}  // namespace

extern "C" int glowbridge_text(uint8_t *weights, uint8_t *mutables, uint8_t *activations) {
  Call call(mutables);
  Request &request = call.request;
  const glowbridge_memory memory{weights, mutables, activations, call.next, request.workspace_size};
#if CHATS
  if (request.message_count != 0) return chat(call, memory);
#endif
#if EXTENDED
  if (request.function == kDecode)
    return BUNDLE(decode)(call.ids, request.id_count, request.argument != 0, write, &call);
#endif
#if TRANSCRIBES
  const auto *const samples = static_cast<const float *>(static_cast<const void *>(call.text));
  return BUNDLE(transcribe)(&memory, samples, request.text_size / sizeof(float), &call.decoding,
                            write, &call);
#else
#if EXTENDED
  if (request.function == kNextTokens) {
    size_t count = 0;
    auto *const best = static_cast<glowbridge_prediction *>(static_cast<void *>(call.output));
    const int status = BUNDLE(next_tokens)(&memory, call.text, request.text_size, call.ids,
                                           request.id_count, best, request.argument, &count);
    request.argument = static_cast<uint32_t>(count);
    return status;
  }
#endif
  return BUNDLE(generate)(&memory, call.text, request.text_size, &call.decoding, write, &call);
#endif
}

// Returns the size of the workspace that the request needs.
extern "C" int glowbridge_text_step(uint8_t *, uint8_t *mutables, uint8_t *) {
  const Call call(mutables);
  const Request &request = call.request;
  size_t size = BUNDLE(generate_workspace_size)(request.text_size, &call.decoding), more = 0;
#if CHATS
  if (request.message_count != 0) {
    size = BUNDLE(chat_workspace_size)(request.text_size, request.message_count, &call.decoding);
    more = sizeof(BUNDLE(conversation)) + 8;
  }
#endif
  constexpr size_t kMost = 1 << 28;
  return static_cast<int>((size < kMost ? size : kMost) + more);
}

extern "C" void glowbridge_text_reset(const uint8_t *, uint8_t *) {}
