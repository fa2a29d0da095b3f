// A conversation on the heap, for a chat model's command-line program and its Python module.
#ifndef GLOWBRIDGE_TEXT_CHAT_HOSTED_HPP
#define GLOWBRIDGE_TEXT_CHAT_HOSTED_HPP

#include <vector>

#include "hosted.hpp"

namespace glowbridge::text {

struct Message {
  uint32_t role;
  std::string content;
};

// Calls `use(text, messages, count)`, where `text` is a loader with enough workspace for them.
template <class Text, class Storage, class Use>
int with_messages(Storage &storage, const std::vector<Message> &messages,
                  const glowbridge_decoding &how, Use use) {
  std::vector<glowbridge_message> views;
  size_t size = 0;
  for (const Message &message : messages) {
    views.push_back({message.role, message.content.data(), message.content.size()});
    size += message.content.size();
  }
  Workspace workspace(Text::chat_workspace_size(size, views.size(), how));
  Text text(storage, workspace.data(), workspace.size());
  return use(text, views.data(), views.size());
}

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_CHAT_HOSTED_HPP
