#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "protocol/inbox/inbox.h"
#include "protocol/inbox/unknown_losses.h"
#include "protocol/request_table.h"

namespace tensorferry::protocol {

// The inbox, and what its senders must hear: credit when a message leaves it, and a rejection when
// one will never be read.
class ReceiveQueue {
 public:
  ReceiveQueue(Context& context, const SessionTable& sessions, RequestTable& requests)
      : context_(context), sessions_(sessions), requests_(requests) {}

  void Add(InboundMessage&& message);
  std::optional<InboundMessage> Take(const Filter& filter);
  // Undoes a Take.
  void PutBack(InboundMessage message);
  // Drops a request's messages and gaps. Returns how many messages there were.
  std::size_t Discard(std::string_view request_id);
  // Tells its sender that a message which was delivered will never be read.
  void ReportUnread(const InboundMessage& message, const Error& error);
  // For closing: does that for every message, and drops everything.
  void Clear();

  void Tick();

  const Inbox& inbox() const { return inbox_; }
  std::uint64_t expired() const { return expired_; }
  std::uint64_t unknown_losses() const { return unknown_loss_count_; }

 private:
  std::optional<InboundMessage> TakeUnknownLoss(const Filter& filter);
  std::optional<InboundMessage> TakeFromInbox(const Filter& filter);
  void ReturnCredit(InboundMessage& message);
  void Expire(InboundMessage& message);

  Context& context_;
  const SessionTable& sessions_;
  RequestTable& requests_;
  Inbox inbox_;
  UnknownLosses unknown_losses_{context_.ttl};
  std::uint64_t expired_ = 0;
  std::uint64_t unknown_loss_count_ = 0;
};

}  // namespace tensorferry::protocol
