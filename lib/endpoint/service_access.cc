#include "endpoint/service_access.h"

#include <utility>

#include "endpoint/access.h"
#include "endpoint/engine.h"

namespace tensorferry::internal {

const Peer& SelfOf(const Endpoint& endpoint) { return Access::EngineOf(endpoint)->self(); }

void KeepRoomForSends(const Endpoint& endpoint) { Access::EngineOf(endpoint)->KeepRoomForSends(); }

Reachability ReachabilityOf(const Endpoint& endpoint, std::uint64_t instance) {
  return Access::EngineOf(endpoint)->ReachabilityOf(instance);
}

std::map<std::uint64_t, std::uint64_t> UpPeers(const Endpoint& endpoint) {
  const ReportContext& context = Access::EngineOf(endpoint)->reporting();
  const EventLoop::Lock lock(context.loop);
  std::map<std::uint64_t, std::uint64_t> peers;
  if (context.state.phase == Phase::kClosed) return peers;
  for (const auto& [id, entry] : context.peers.entries()) {
    if (entry.up && !context.channels.HasHungUp(id)) peers.emplace(id, entry.up_since);
  }
  return peers;
}

bool IsCancelled(const Endpoint& endpoint, const std::string& request_id) {
  const ReceiveContext& context = Access::EngineOf(endpoint)->receiving();
  const EventLoop::Lock lock(context.loop);
  return context.requests.Cancellation(request_id).has_value();
}

std::optional<Message> TryRecv(const Endpoint& endpoint, Duration timeout,
                               std::optional<std::string>& damaged) {
  Engine& engine = *Access::EngineOf(endpoint);
  const RecvOptions any;
  RecvWait wait(engine.receiving(), any, false);
  try {
    return engine.Counted([&] { return wait.Poll(engine.receiving().state.Deadline(timeout)); });
  } catch (const Corrupt&) {
    const auto& taken = wait.taken();
    damaged = taken && taken->header ? taken->header->request_id : "";
    throw;
  }
}

Delivery SendWithoutGap(const Endpoint& endpoint, const Target& to, TensorList tensors,
                        std::string request_id, std::string meta, Duration timeout) {
  const std::shared_ptr<Engine>& engine = Access::EngineOf(endpoint);
  const SendOptions options{.request_id = std::move(request_id),
                            .meta = std::move(meta),
                            .timeout = timeout,
                            .blocking = false};
  return Access::MakeDelivery(engine, engine->Counted([&] {
    return Send(engine->sending(), {&to, 1}, tensors, options, OnFailure::kLeaveNothing);
  }));
}

void KeepUntilFreed(const Buffer& buffer, std::shared_ptr<void> lease) {
  std::shared_ptr<memory::Slot>& slot = Access::StateOf(buffer).slot;
  slot = WithLease(std::move(slot), std::move(lease));
}

void ReportActivity(const Endpoint& endpoint, StageActivity activity) {
  const ReportContext& context = Access::EngineOf(endpoint)->reporting();
  const EventLoop::Lock lock(context.loop);
  context.activity = std::move(activity);
}

Message FromStage(const Message& message, std::string stage, std::string meta) {
  MessageBody body = Access::BodyOf(message);
  const protocol::MessageHeader& old = *body.header;
  body.header = std::make_shared<protocol::MessageHeader>(
      protocol::MessageHeader{old.request_id, old.key, std::move(meta), old.layout});
  body.origin = std::make_shared<PipelineOrigin>(PipelineOrigin{std::move(stage), {}});
  return Access::MakeMessage(std::move(body));
}

Message Join(const std::vector<Message>& messages) {
  if (messages.size() == 1) return messages.front();
  const auto origin = std::make_shared<PipelineOrigin>();
  const auto header = std::make_shared<protocol::MessageHeader>();
  header->request_id = messages.front().request_id();
  std::size_t count = 0;
  for (const Message& message : messages) count += message.size();
  header->layout = protocol::Layout(count);
  for (auto message = messages.begin(); message != messages.end(); ++message) {
    for (const Message& earlier : std::span(messages.begin(), message)) {
      const std::string both = fmt::format("{} and {} both sent", base::Quote(earlier.stage()),
                                           base::Quote(message->stage()));
      if (!earlier.meta().empty() && !message->meta().empty() && earlier.meta() != message->meta())
        throw InvalidArgument(both + " meta, and a joined message has only one");
      for (const Tensor& tensor : message->tensors()) {
        if (earlier.contains(tensor.name()))
          throw InvalidArgument(fmt::format("{} a tensor {}", both, base::Quote(tensor.name())));
      }
    }
    if (header->meta.empty()) header->meta = message->meta();
    for (const Tensor& tensor : message->tensors()) {
      header->layout.Add(tensor.name(), tensor.dtype(), tensor.shape());
      origin->joined.push_back(tensor);
    }
  }
  const MessageBody& first = Access::BodyOf(messages.front());
  return Access::MakeMessage(
      {.sender = first.sender, .header = header, .path = first.path, .origin = origin});
}

}  // namespace tensorferry::internal
