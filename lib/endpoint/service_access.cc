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

bool IsCancelled(const Endpoint& endpoint, const std::string& request_id) {
  const ReceiveContext& context = Access::EngineOf(endpoint)->receiving();
  const EventLoop::Lock lock(context.loop);
  return context.requests.Cancellation(request_id).has_value();
}

Delivery SendNotice(const Endpoint& endpoint, const Target& to, std::string request_id,
                    std::string meta, Duration timeout) {
  const std::shared_ptr<Engine>& engine = Access::EngineOf(endpoint);
  const SendOptions options{.request_id = std::move(request_id),
                            .meta = std::move(meta),
                            .timeout = timeout,
                            .blocking = false};
  return Access::MakeDelivery(engine, engine->Counted([&] {
    return Send(engine->sending(), {&to, 1}, {}, options, OnFailure::kLeaveNothing);
  }));
}

Message WithMeta(const Message& message, std::string meta) {
  return Access::WithMeta(message, std::move(meta));
}

}  // namespace tensorferry::internal
