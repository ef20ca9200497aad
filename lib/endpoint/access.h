#pragma once

#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "endpoint/tensors/buffer_state.h"
#include "memory/staging.h"
#include "protocol/messages.h"
#include "tensorferry/endpoint.h"

// What lies behind the public handles.
namespace tensorferry::internal {

struct MessageBody {
  std::shared_ptr<const Peer> sender;
  protocol::Parcel parcel;
  Path path = Path::kInline;
  bool writable = false;
};

struct Access {
  static Core& CoreOf(const Endpoint& endpoint) { return endpoint.core(); }
  static Message MakeMessage(MessageBody body);
  static Message WithMeta(const Message& message, std::string meta);
  static Tensor MakeTensor(std::shared_ptr<const MessageBody> body, std::size_t index);
  static Copy MakeCopy(std::shared_ptr<device::Completion> completion);
  static Buffer MakeBuffer(std::shared_ptr<BufferState> state);
  static const std::shared_ptr<const MessageBody>& BodyOf(const Tensor& tensor) {
    return tensor.body_;
  }
  static BufferState& StateOf(const Buffer& buffer) { return *buffer.state_; }
  static Delivery MakeDelivery(std::shared_ptr<Core> core, std::shared_ptr<DeliveryState> state);
};

inline protocol::Payload PayloadOf(const std::shared_ptr<memory::Slot>& slot) {
  return slot ? protocol::Payload{slot, slot->data, slot->size} : protocol::Payload();
}

}  // namespace tensorferry::internal
