#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "protocol/host.h"
#include "protocol/session/credit.h"
#include "protocol/session/templates.h"
#include "protocol/wire_fwd.h"

namespace tensorferry::protocol {

// The sending half of a session. It numbers entries from 1, and keeps each until the peer has
// acknowledged it, so that it can be sent again.
class Outbox {
 public:
  class Writer {
   public:
    virtual ~Writer() = default;
    virtual bool IsUp() const = 0;
    // Adds the epochs and the status, and sends the frame.
    virtual void Transmit(pb::Frame& frame) = 0;
    virtual void Transmit(Batch& batch) = 0;
  };

  Outbox(Context& context, Writer& writer, std::uint64_t peer_inbox_max)
      : context_(context), writer_(writer), credit_(peer_inbox_max) {}
  ~Outbox() { context_.bursts.Release(*this, burst_); }
  Outbox(const Outbox&) = delete;
  Outbox& operator=(const Outbox&) = delete;

  // Take it before staging a message, and refund it if the message is never sent.
  Credit& credit() { return credit_; }
  const Credit& credit() const { return credit_; }

  // Each returns the entry's seq.
  std::uint64_t Send(OutboundMessage&& message);
  std::uint64_t Send(pb::Entry control);
  // Sends a gap. It takes one message of credit, whether or not there is any.
  void Send(const FailedSend& failed);
  // Tells the peer that its message `seq` is refused, or was delivered and will never be read.
  void Reject(std::uint64_t seq, const Error& error, bool was_delivered);
  // Tells the peer that acknowledgements no longer cover these messages of its own.
  void ReportOvertaken(std::span<const std::uint64_t> seqs);
  // Sends whatever is queued and can go.
  void Flush();

  // Lets the peer start on a payload that is still being staged. The caller holds the offer, and
  // must either send a message that `commits` the seq returned, or retract it.
  std::uint64_t OfferProvisionally(const std::shared_ptr<Offer>& offer, std::uint64_t size,
                                   const std::string& request_id);
  void Retract(std::uint64_t seq);
  // The offer that went under `seq`, if it has been held ever since.
  Offer* FindOffer(std::uint64_t seq) const;

  void FillStatus(Status& status);
  void FillBye(pb::Bye& bye) const;
  // `received` is the last entry that has come from the peer. Returns whether the status brought
  // an acknowledgement or credit.
  bool OnStatus(const Status& status, std::uint64_t received);
  // The peer has let later messages pass this one, and will answer it by itself.
  void OnOvertaken(std::uint64_t seq);
  void OnDelivered(std::uint64_t seq);
  // Fails the message `seq`. False if it already has its outcome.
  bool Fail(std::uint64_t seq, const Error& failure);
  // Fails every undecided message with PeerLost, and leaves a marker in its place. Should the peer
  // come back, it keeps the messages that it has in whole, and reports the others as gaps.
  void Withdraw(const Peer& peer, std::string_view why);

  std::uint64_t last() const { return acknowledged_ + items_.size(); }
  std::uint64_t last_message() const { return last_message_; }
  // Whether the peer has yet to hear of a message, a gap, or a message of its own that goes unread.
  bool has_news() const {
    return std::max(last_message_, last_late_rejection_) > acknowledged_ || !overtaken_.empty();
  }
  std::size_t unacknowledged() const { return items_.size() + overtaken_.size(); }

 private:
  struct Item {
    explicit Item(OutboundMessage&& sent) : message(std::move(sent)) {}
    explicit Item(std::shared_ptr<const pb::Entry> entry) : control(std::move(entry)) {}

    OutboundMessage message;                   // Unless there is a `control`.
    std::shared_ptr<const pb::Entry> control;  // Has no seq.
    std::uint32_t template_number = 0;
    bool is_batched = false;  // It follows that template. Otherwise it makes it.
    bool is_overtaken = false;
  };

  void TransmitBatch();
  void TransmitAlone(const Item& item);
  Item* FindItem(std::uint64_t seq);
  void Acknowledge(std::uint64_t seq);
  void Finish(OutboundMessage& message, const std::optional<Error>& failure);

  Context& context_;
  Writer& writer_;
  Credit credit_;
  Templates templates_;
  Bursts::Burst burst_;
  std::deque<Item> items_;                              // Those after `acknowledged_`.
  std::map<std::uint64_t, OutboundMessage> overtaken_;  // Those before it that are undecided.
  std::map<std::uint64_t, std::weak_ptr<Offer>> provisional_;
  std::uint64_t acknowledged_ = 0;
  std::uint64_t sent_ = 0;
  std::uint64_t last_message_ = 0;
  std::uint64_t last_exception_ = 0;
  std::uint64_t last_late_rejection_ = 0;
  bool urgent_ = false;  // Goes with the next status.
};

}  // namespace tensorferry::protocol
