// The methods that the pybind11 class `Text` has if its model has a chat template.
#ifndef GLOWBRIDGE_TEXT_CHAT_MODULE_HPP
#define GLOWBRIDGE_TEXT_CHAT_MODULE_HPP

#include "chat_hosted.hpp"
#include "module.hpp"

namespace glowbridge::text {

// `Owner` is the bound class, which the module must have defined already.
template <class Text, class Owner>
class PythonChat {
  using Generator = PythonGenerator<Text, Owner>;

 public:
  static void define(py::module_ &module) {
    py::class_<Owner> type = module.attr("Text");
    type.def("chat", &chat, py::arg("messages"), py::arg("max_tokens") = py::none(),
             "The assistant's reply. The keywords are the decoding settings.");
    type.def("encode_chat", &encode, py::arg("messages"), "The token ids of a conversation.");
  }

 private:
  static std::string chat(Owner &owner, py::iterable given, py::object max_tokens,
                          py::kwargs keywords) {
    using Conversation = typename Text::Conversation;
    if (!owner.conversation_) owner.conversation_ = std::make_shared<Conversation>();
    Conversation &conversation = *static_cast<Conversation *>(owner.conversation_.get());
    const Settings settings = Generator::read_settings(Text::chat_decoding(), max_tokens, keywords);
    const glowbridge_decoding how = settings.decoding();
    std::string reply;
    Owner::raise_for(with_messages<Text>(
        owner.storage(), read_messages(given), how, [&](Text &text, auto first, size_t count) {
          return text.chat(conversation, first, count, how, Generator::append_to(reply));
        }));
    return reply;
  }

  static std::vector<int32_t> encode(Owner &owner, py::iterable given) {
    std::vector<int32_t> ids;
    Owner::raise_for(with_messages<Text>(
        owner.storage(), read_messages(given), {}, [&](Text &text, auto first, size_t count) {
          size_t total = 0;
          text.encode_chat(first, count, nullptr, 0, total);
          ids.resize(total);
          return text.encode_chat(first, count, ids.data(), ids.size(), total);
        }));
    return ids;
  }

  static std::vector<Message> read_messages(py::iterable given) {
    const py::tuple roles = py::make_tuple("system", "user", "assistant");
    std::vector<Message> messages;
    for (const py::handle item : given) {
      const py::dict message = py::isinstance<py::dict>(item) ? item.cast<py::dict>() : py::dict();
      const py::object role = message.attr("get")("role"), content = message.attr("get")("content");
      if (message.size() != 2 || !roles.contains(role) || !py::isinstance<py::str>(content)) {
        throw py::value_error(
            "a message is a dict with only a 'role', which is 'system', 'user' or 'assistant', and "
            "a 'content', which is a str");
      }
      messages.push_back({roles.attr("index")(role).cast<uint32_t>(), py::str(content)});
    }
    return messages;
  }
};

// Defines a `chat` that says why the template could not be compiled.
template <class Owner>
void define_refused_chat(py::module_ &module, const char *why) {
  py::class_<Owner> type = module.attr("Text");
  type.def("chat", [why](Owner &, py::args, py::kwargs) { throw py::value_error(why); });
}

}  // namespace glowbridge::text

#endif  // GLOWBRIDGE_TEXT_CHAT_MODULE_HPP
