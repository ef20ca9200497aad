#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "endpoint/send/sending.h"

namespace tensorferry::internal {

// One message, from the call to its descriptors. It waits for the receivers and their credit,
// stages the tensors, and offers them to each receiver.
class SendCall {
 public:
  SendCall(SendContext& context, std::span<const Target> to, TensorList tensors,
           const SendOptions& options, OnFailure on_failure);

  // Does it all on this thread.
  std::shared_ptr<DeliveryState> Run(TensorList tensors);
  // Leaves it to the task queue of its first receiver.
  static std::shared_ptr<DeliveryState> Enqueue(std::shared_ptr<SendCall> self, TensorList tensors);

 private:
  struct Receiver {
    Destination destination;
    protocol::PeerId peer = 0;
    std::uint64_t epoch = 0;
    bool has_credit = false;
    bool has_outcome = false;  // Or will get it from the protocol.
    std::optional<Error> failure;
  };

  void RequireWanted() const TF_LOCKED;
  protocol::Session* Reach(Receiver& receiver) TF_LOCKED;
  bool CanAdmit() TF_LOCKED;
  [[noreturn]] void ExplainRefusal() TF_LOCKED;
  void Admit(EventLoop::Lock& lock) TF_LOCKED;
  void ChooseStaging() TF_LOCKED;
  void RequireWorthStaging();
  void StagePayload(TensorList tensors);
  void SendDescriptors() TF_LOCKED;
  void Fail(std::size_t index, const Error& error) TF_LOCKED;
  void Refund() TF_LOCKED;

  // These are for non-blocking sends.
  static void RunQueued(SendContext& context, const std::weak_ptr<SendCall>& queued);
  std::shared_ptr<SendCall> LeaveQueue() TF_LOCKED;
  void FailOverdueBehind(EventLoop::Lock& lock) TF_LOCKED;
  void FinishQueued(const std::optional<Error>& failure) TF_LOCKED;

  SendContext& context_;
  const base::Time started_ = base::Clock::now();
  const base::Time deadline_;
  const Duration ttl_;
  const OnFailure on_failure_;
  const std::shared_ptr<protocol::MessageHeader> header_;
  const std::uint64_t cost_;
  std::vector<Receiver> receivers_;
  Packer packer_;
  BufferClaim buffers_;

  std::uint64_t position_ = 0;
  base::Time redial_ends_;
  bool lacked_credit_ = false;
  std::shared_ptr<DeliveryState> delivery_;

  bool blocking_ = true;
  std::string queue_key_;
  std::optional<decltype(SendQueue::by_deadline)::iterator> in_queue_;
  std::vector<TensorRef> held_;

  memory::Tiers tiers_;
  bool needs_slot_ = false;
  bool checksum_ = false;
  protocol::Region payload_;
};

}  // namespace tensorferry::internal
