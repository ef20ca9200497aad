#pragma once

#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "endpoint/tensors/buffer_state.h"
#include "protocol/messages.h"
#include "tensorferry/endpoint.h"

// What lies behind the public handles.
namespace tensorferry::internal {

struct MessageBody {
  std::shared_ptr<const Peer> sender;
  std::shared_ptr<const protocol::MessageHeader> header;
  protocol::Region payload;
  Path path{};
  bool writable = false;
};

struct Access {
  static const std::shared_ptr<Engine>& EngineOf(const Endpoint& endpoint) {
    endpoint.engine();  // Throws if it has been moved from.
    return endpoint.engine_;
  }
  static Message MakeMessage(MessageBody body);
  static Message WithMeta(const Message& message, std::string meta);
  static Tensor MakeTensor(std::shared_ptr<const MessageBody> body, std::size_t index);
  static Copy MakeCopy(std::shared_ptr<device::Completion> completion);
  static Buffer MakeBuffer(std::shared_ptr<BufferState> state);
  static const std::shared_ptr<const MessageBody>& BodyOf(const Tensor& tensor) {
    return tensor.body_;
  }
  static const MessageBody& BodyOf(const Message& message) { return *message.body_; }
  static BufferState& StateOf(const Buffer& buffer) { return *buffer.state_; }
  static Delivery MakeDelivery(std::shared_ptr<Engine> engine,
                               std::shared_ptr<DeliveryState> state);
};

}  // namespace tensorferry::internal
