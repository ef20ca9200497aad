#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "base/fork.h"
#include "endpoint/peers/destination.h"
#include "endpoint/receive/message_wait.h"
#include "endpoint/tensors/landing.h"
#include "tensorferry/endpoint.h"

namespace tensorferry::internal {

// One call to a ticket's owner: a get, a renewal or a drop. Destroying it abandons the call.
class TicketCall final : public MessageWait {
 public:
  // Each throws InvalidArgument.
  TicketCall(ReceiveContext& context, const Target& owner, protocol::TicketRequest request);
  TicketCall(ReceiveContext& context, std::string_view ticket, protocol::TicketRequest request);
  ~TicketCall() override;

  // Has a get's tensors copied to `targets`, if there are any. Call it before any wait.
  void SetTargets(std::vector<TensorOut> targets, ParallelCopier& copier);

  // A whole get.
  Message AwaitTensors(base::Time deadline);
  // The last step of one, for a message that Poll has given. If it throws, the same get finds the
  // message again.
  Message Land(const Message& message, base::Time deadline);
  // For a call whose answer need have no tensors. Throws its failure.
  void AwaitAnswer(base::Time deadline);
  // For a get with `at_once`: std::nullopt if the owner has no such key, or does not connect soon.
  std::optional<Message> AwaitIfPut(base::Time deadline);

  bool is_dialling() const override { return call_ == 0; }

 private:
  std::optional<protocol::InboundMessage> Take() override TF_LOCKED;
  void Return(protocol::InboundMessage message) override TF_LOCKED;
  Error ExplainTimeout() override TF_LOCKED;

  // While it lives, a channel may write to the targets.
  class Lending;

  void Abandon();
  // False while the owner has not been reached.
  bool Start() TF_LOCKED;
  // Returns once the answer is whole, or at the deadline.
  void LandArrivals(base::Time deadline);

  const Destination owner_;
  protocol::TicketRequest request_;
  std::optional<Landing> landing_;
  std::uint64_t call_ = 0;
  bool has_ended_ = false;
  base::ForkStamp fork_stamp_;
};

}  // namespace tensorferry::internal
