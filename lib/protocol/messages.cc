#include "protocol/messages.h"

#include <fmt/core.h>

#include <utility>

#include "base/text.h"
#include "protocol/limits.h"

namespace tensorferry::protocol {

std::uint64_t MessageHeader::Cost() const {
  // A table of usual size is bounded by the count of messages, and is free so that an inbox of
  // 64 MiB takes four messages of 16 MiB.
  const std::uint64_t table = layout.footprint();
  return layout.end() + meta.size() + (table > 4 * kKiB ? table : 0);
}

std::string MessageHeader::Describe() const {
  std::string text = "a message";
  if (!request_id.empty()) text += " of request " + base::Quote(request_id);
  if (!key.empty()) text += fmt::format(" (key {})", base::Quote(key));
  return text;
}

void InboundMessage::BecomeGap(const Error& error) {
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
