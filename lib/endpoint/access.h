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

// What a message of a pipeline has besides.
struct PipelineOrigin {
  std::string stage;
  std::vector<Tensor> joined;  // If there are any, these are its tensors, and it has no payload.
};

struct MessageBody {
  std::shared_ptr<const Peer> sender;
  std::shared_ptr<const protocol::MessageHeader> header;
  protocol::Region payload;
  Path path{};
  bool writable = false;
  std::shared_ptr<const PipelineOrigin> origin;
};

struct Access {
  static const std::shared_ptr<Engine>& EngineOf(const Endpoint& endpoint) {
    endpoint.engine();  // Throws if it has been moved from.
    return endpoint.engine_;
  }
  static Message MakeMessage(MessageBody body);
  static Tensor MakeTensor(std::shared_ptr<const MessageBody> body, std::size_t index);
  static Copy MakeCopy(std::shared_ptr<device::Completion> completion);
  static const device::Completion& CompletionOf(const Copy& copy) { return *copy.completion_; }
  // Where a copy to `out` reads the tensor: in its sender's device arena if it can, else on the
  // host.
  static const std::byte* SourceFor(const Tensor& tensor, const TensorOut& out);
  static bool IsOnGpu(const Tensor& tensor) { return tensor.on_gpu_; }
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
