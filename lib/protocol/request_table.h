#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "protocol/expiring_map.h"
#include "protocol/session/session_table.h"

namespace tensorferry::protocol {

// The requests of the last `ttl`: which are cancelled, and which peers each has involved. Messages
// are sent through it, so that a cancel can follow them.
class RequestTable {
 public:
  // A peer that a request has come from or gone to.
  struct Participant {
    PeerId peer = 0;
    bool is_sender = false;
    std::uint64_t loss_reported = 0;  // For the host to note. A later message resets it.
  };

  RequestTable(Context& context, const SessionTable& sessions);

  // The session must be up, and the caller must have taken the credit.
  EntryId Send(Session& session, OutboundMessage&& message);
  // Puts a gap in the place of a send, or passes on the cancel of its request.
  void Send(Session& session, const FailedSend& failed);

  void AddParticipant(std::string_view request_id, PeerId peer, bool is_sender);
  // Null for a request that has had no message within `ttl`.
  std::vector<Participant>* ParticipantsOf(std::string_view request_id) {
    return participants_.Find(request_id);
  }

  // The error for using this request, if it has been cancelled.
  std::optional<Error> Cancellation(std::string_view request_id) const {
    return cancelled_.size() == 0 ? std::nullopt : FindCancellation(request_id);
  }
  // False if it was cancelled already.
  bool MarkCancelled(std::string_view request_id);
  // Tells each of its participants but `told_by`.
  void ForwardCancel(const std::string& request_id, PeerId told_by);
  std::uint64_t cancels() const { return cancels_; }  // Counts the requests ever cancelled.

  void Tick();
  std::size_t size() const { return cancelled_.size() + participants_.size(); }

 private:
  std::optional<Error> FindCancellation(std::string_view request_id) const;
  void AddNewParticipant(std::vector<Participant>& all, Participant added) const;

  Context& context_;
  const SessionTable& sessions_;
  ExpiringMap<bool> cancelled_;
  ExpiringMap<std::vector<Participant>> participants_;
  std::uint64_t cancels_ = 0;
};

}  // namespace tensorferry::protocol
