#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>

#include "endpoint/send/deliveries.h"
#include "endpoint/send/offerer.h"
#include "endpoint/send/send_order.h"
#include "endpoint/send/send_queue.h"
#include "endpoint/send/small_sender.h"
#include "endpoint/tensors/stager.h"

namespace tensorferry::internal {

// What sends work with.
struct SendContext {
  const EndpointState& state;
  EventLoop& loop;
  io::TaskQueues& task_queues;
  Stager& stager;
  Counters& counters;
  Offerer& offerer;
  PeerFinder& finder TF_UNDER_LOCK;
  const channel::ChannelSet& channels TF_UNDER_LOCK;
  const protocol::SessionTable& sessions TF_UNDER_LOCK;
  protocol::RequestTable& requests TF_UNDER_LOCK;
  SendOrder& order TF_UNDER_LOCK;
  Deliveries& deliveries TF_UNDER_LOCK;
  std::map<std::string, SendQueue> queues TF_UNDER_LOCK;  // By Destination::Key.
  SmallSender small_sender TF_UNDER_LOCK;
};

// Whether a send that is accepted and then fails owes its receiver a gap.
enum class OnFailure : std::uint8_t { kLeaveGap, kLeaveNothing };

// Endpoint::Send.
std::shared_ptr<DeliveryState> Send(SendContext& context, std::span<const Target> to,
                                    TensorList tensors, const SendOptions& options,
                                    OnFailure on_failure = OnFailure::kLeaveGap);

// The same if the message is small and can go at once, which never waits. Otherwise null.
std::shared_ptr<DeliveryState> TrySendSmall(SendContext& context, const Target& to,
                                            TensorList tensors, const SendOptions& options);

// Waits for the sends so far, and returns what Endpoint::Flush must throw.
std::optional<Error> Flush(SendContext& context, EventLoop::Lock& lock,
                           base::Time deadline) TF_LOCKED;

}  // namespace tensorferry::internal
