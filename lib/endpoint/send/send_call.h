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
  enum class Readiness : std::uint8_t {
    kAdmitted,
    kWaits,   // For a receiver, or for credit.
    kBehind,  // Only for earlier sends.
  };

  SendCall(SendContext& context, std::span<const Target> to, TensorList tensors,
           const SendOptions& options, OnFailure on_failure);

  // A blocking send.
  std::shared_ptr<DeliveryState> Run(TensorList tensors);

  // The steps of a non-blocking one, in order. SendQueue takes them from Accept on.
  void HoldTensors(TensorList tensors) { held_.assign(tensors.begin(), tensors.end()); }
  std::uint64_t Accept(SendQueue& queue) TF_LOCKED;  // Returns its position.
  Readiness TryAdmit() TF_LOCKED;                    // Takes its credit, if it can go.
  void Stage(TensorList tensors);
  void ReleaseTensors();
  void SendDescriptors() TF_LOCKED;
  void Finish(const std::optional<Error>& failure) TF_LOCKED;

  // Throws if it is cancelled, or the endpoint has closed.
  void RequireWanted() const TF_LOCKED;
  // Throws why it has not been admitted by its deadline.
  [[noreturn]] void ExplainRefusal() TF_LOCKED;

  const protocol::MessageHeader& header() const { return *header_; }
  const Destination& first_receiver() const { return receivers_.front().destination; }
  bool may_wait_for_the_queue() const { return on_failure_ == OnFailure::kLeaveGap; }
  base::Time deadline() const { return deadline_; }
  std::uint64_t cost() const { return cost_; }
  std::uint64_t position() const { return position_; }
  TensorList held_tensors() const { return held_; }
  std::shared_ptr<DeliveryState> delivery() const { return delivery_; }

 private:
  struct Receiver {
    Destination destination;
    protocol::PeerId peer = 0;
    std::uint64_t epoch = 0;
    bool has_credit = false;
    bool has_outcome = false;  // Or will get it from the protocol.
    std::optional<Error> failure;
    ProvisionalOffer provisional;
  };

  protocol::Session* Reach(Receiver& receiver) TF_LOCKED;
  Readiness Check(base::Time& room_wanted_since) TF_LOCKED;
  void ChooseStaging() TF_LOCKED;
  void ChooseGpu() TF_LOCKED;
  bool WouldTakeRoomOutOfTurn() const TF_LOCKED;
  bool TryPassOnHeap(base::Time room_wanted_since) TF_LOCKED;
  void CountWaitForCredit() TF_LOCKED;
  void RequireWorthStaging();
  void Reserve();
  void OfferProvisionally();
  void OnStaged(std::uint64_t size);
  void Fail(std::size_t index, const Error& error) TF_LOCKED;
  // Returns the credit and retracts the offers that no descriptor has used.
  void Undo() TF_LOCKED;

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
  std::optional<base::Time> redial_ends_;
  base::Time next_try_on_heap_;
  bool lacked_credit_ = false;
  std::shared_ptr<DeliveryState> delivery_;

  SendQueue* queue_ = nullptr;  // Null for a blocking send.
  std::vector<TensorRef> held_;

  memory::Tiers tiers_;
  std::optional<int> gpu_;  // Whose device arena comes first.
  bool needs_slot_ = false;
  bool checksum_ = false;
  bool is_in_place_ = false;       // `payload_` has the bytes from the start.
  bool may_travel_early_ = false;  // Some receiver may fetch the bytes while they are staged.
  protocol::Region payload_;
};

}  // namespace tensorferry::internal
