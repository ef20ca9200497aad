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

Message WithMeta(const Message& message, std::string meta) {
  return Access::WithMeta(message, std::move(meta));
}

}  // namespace tensorferry::internal
