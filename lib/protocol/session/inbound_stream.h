#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string_view>

#include "protocol/host.h"
#include "protocol/session/arrival_queue.h"
#include "protocol/session/credit.h"
#include "protocol/session/outbox.h"

namespace tensorferry::protocol {

// The receiving half of a session: one peer's messages, from their descriptors to the inbox. Each
// waits here until it and all before it of its request have their whole payloads.
class InboundStream {
 public:
  class Listener {
   public:
    virtual ~Listener() = default;
    virtual std::optional<Error> WhyUnwanted(const InboundMessage& message) = 0;
    virtual void Deliver(InboundMessage&& message) = 0;
    virtual TargetPlan PlanTargets(const InboundMessage& message) = 0;
    virtual void OnArrival(const InboundMessage& message, Arrival arrival) = 0;
  };

  // `outbox` takes what must be said back to the peer.
  InboundStream(Context& context, const Peer& peer, std::uint64_t epoch, Outbox& outbox,
                Listener& listener);

  // Takes the next entry. False if it is not about a message or an offer. DeliverComplete must
  // follow.
  bool Receive(pb::Entry& entry);
  // The same for those of its entries that come next.
  void Receive(const Batch& batch);
  void OnArrival(std::uint64_t seq, const Region& payload, std::uint64_t size);
  void OnFetched(std::uint64_t seq, FetchResult result);
  // Hands over the messages that are complete. Returns whether there was any.
  bool DeliverComplete();

  // Each stops fetching, and leaves gaps in place of the messages concerned.
  void AbortUnwanted();
  void AbortAll(std::string_view why);

  // Delivers a gap that stands for any number of messages, of unknown requests.
  void ReportUnknownLoss(std::string_view why);

  void ReturnCredit(std::uint64_t cost) { credit_.Free(cost); }
  void FillStatus(Status& status) const;
  std::uint64_t received() const { return received_; }

 private:
  // A payload that is not here yet, or that has no message yet.
  struct Transfer {
    enum class State : std::uint8_t { kFetching, kUnconfirmed, kComplete };

    std::uint64_t size = 0;
    InboundMessage* message = nullptr;  // In `queue_`. Null while the offer is provisional.
    State state = State::kFetching;
    FetchResult result;
  };
  // By the seq of the entry that brought the offer.
  using Transfers = std::map<std::uint64_t, Transfer>;

  // What a descriptor or a template says of a message, apart from its header.
  struct Announcement {
    ReceivedOffer offer;
    std::string_view key;
    std::uint64_t cost = 0;
    Duration ttl{0};
    std::uint64_t call = 0;
    std::uint64_t commits = 0;
    bool counted = false;
    bool replaceable = false;
  };

  InboundMessage Admit(std::uint64_t seq, std::uint64_t call, std::uint64_t cost);
  void AddComplete(InboundMessage&& message);
  void Deliver(InboundMessage&& message);
  bool HoldsUpItsRequest(Transfers::const_iterator provisional, std::string_view request_id) const;
  const Layout* KeepTemplate(const pb::MessageDescriptor& descriptor);
  void ReceiveDescriptor(std::uint64_t seq, pb::MessageDescriptor& descriptor);
  template <typename MakeHeader>
  void ReceiveMessage(const Announcement& announced, const MakeHeader& make_header);
  void ReceiveWithdrawn(const pb::Entry& entry);
  void ReceiveProvisional(std::uint64_t seq, const pb::ProvisionalOffer& offer);
  void ReceiveConfirmation(std::uint64_t seq);
  void CompleteIfCommitted(Transfers::iterator transfer);
  void Abort(Transfers::iterator transfer, const std::optional<Error>& error);
  void AbortThrough(std::uint64_t seq, std::string_view why);
  Error NotReceived(const InboundMessage& message, ErrorCode code, std::string_view why) const;

  Context& context_;
  const std::shared_ptr<const Peer> peer_;
  const std::uint64_t epoch_;
  Outbox& outbox_;
  Listener& listener_;

  Credit credit_;
  std::uint64_t received_ = 0;
  std::uint64_t handled_ = 0;   // Lags while an entry is in hand, when a channel may send a status.
  bool has_delivered_ = false;  // Since the last DeliverComplete.
  Templates templates_;
  ArrivalQueue queue_;
  std::uint64_t overtaken_through_ = 0;  // The sender knows which up to here were left in `queue_`.
  Transfers transfers_;
  Credit provisional_;  // Bounds the offers that have no message yet, and so have taken no credit.
};

}  // namespace tensorferry::protocol
