#pragma once

#include <string>
#include <utility>

#include "protocol/payload.h"

namespace tensorferry::testing {

// An offer that is only a channel's name and a descriptor.
class TextOffer final : public protocol::Offer {
 public:
  TextOffer(std::string channel, std::string descriptor)
      : channel_(std::move(channel)), descriptor_(std::move(descriptor)) {}

  std::string_view channel() const override { return channel_; }
  std::string_view descriptor() const override { return descriptor_; }
  protocol::Payload source() const override { return {}; }

 private:
  const std::string channel_;
  const std::string descriptor_;
};

}  // namespace tensorferry::testing
