#pragma once

#include <functional>
#include <optional>
#include <string_view>

#include "protocol/messages.h"

namespace tensorferry::protocol {

// What a receive is waiting for. What is unset matches everything.
struct Filter {
  std::optional<std::string_view> request_id;
  std::optional<std::string_view> key;
  std::optional<std::string_view> sender_name;
  std::function<bool(const Peer&)> sender;

  bool NamesRequestOrKey() const { return request_id || key; }
  bool Admits(const Peer& from) const {
    return (!sender_name || *sender_name == from.name) && (!sender || sender(from));
  }
  bool Admits(const InboundMessage& message) const {
    const MessageHeader& header = *message.header;
    return (!request_id || *request_id == header.request_id) && (!key || *key == header.key) &&
           Admits(*message.sender);
  }

  // A gap that this filter admits.
  InboundMessage Gap(std::shared_ptr<const Peer> from, const Error& error) const {
    const auto header = std::make_shared<MessageHeader>(MessageHeader{
        .request_id = std::string(request_id.value_or("")), .key = std::string(key.value_or(""))});
    return {.sender = std::move(from), .header = header, .gap = error};
  }
};

}  // namespace tensorferry::protocol
