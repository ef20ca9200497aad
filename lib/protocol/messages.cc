#include "protocol/messages.h"

#include <fmt/core.h>

#include <cstring>
#include <utility>

#include "base/hot_path.h"
#include "base/text.h"

namespace tensorferry::protocol {

TF_RARE_PATH std::string MessageHeader::Describe() const {
  std::string text = "a message";
  if (!request_id.empty()) text += " of request " + base::Quote(request_id);
  if (!key.empty()) text += fmt::format(" (key {})", base::Quote(key));
  return text;
}

TF_HOT_PATH std::shared_ptr<MessageHeader> HeaderRecycler::Make(std::string_view request_id,
                                                                std::string_view key,
                                                                std::string_view meta,
                                                                const Layout& layout) {
  std::shared_ptr<MessageHeader> header =
      headers_.Take(request_id.size() + key.size() + meta.size(),
                    [](std::size_t /*bytes*/) { return std::make_shared<MessageHeader>(); });
  const auto set = [](std::string& field, std::string_view text) {
    if (field.size() != text.size()) {
      field = text;
    } else if (!text.empty()) {
      std::memcpy(field.data(), text.data(), text.size());
    }
  };
  set(header->request_id, request_id);
  set(header->key, key);
  set(header->meta, meta);
  header->layout = layout;
  header->checksum.reset();
  return header;
}

TF_RARE_PATH void InboundMessage::BecomeGap(const Error& error) {
  auto bare = std::make_shared<MessageHeader>();
  if (header) {
    bare->request_id = header->request_id;
    bare->key = header->key;
  }
  header = std::move(bare);
  payload = {};
  gap = error;
}

}  // namespace tensorferry::protocol
