#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "protocol/expiring_map.h"
#include "protocol/host.h"
#include "protocol/inbox/inbox.h"
#include "protocol/inbox/unknown_losses.h"
#include "protocol/messages.h"
#include "protocol/session/session.h"
#include "protocol/tickets/tickets.h"

namespace tensorferry::protocol {

// One endpoint's protocol state. It does no I/O, reads no clock and takes no lock: its host feeds
// it the time and events, on one thread at a time, and calls Drain after each batch.
class Node : private Session::Owner {
 public:
  struct Counts {
    std::uint64_t expired = 0;
    std::uint64_t cancelled = 0;
    std::uint64_t connections = 0;
    std::uint64_t unknown_losses = 0;
  };

  // A peer that a request has come from or gone to.
  struct Party {
    PeerId peer = 0;
    bool is_sender = false;
    std::uint64_t loss_reported = 0;  // For the host to note. A later message resets it.
  };

  // Requests and ended keys are remembered for `ttl`.
  Node(Profile self, Duration ttl, Host& host, Time now);
  ~Node() override;

  // The time of the calls that follow.
  void SetTime(Time now) { now_ = now; }
  Time now() const override { return now_; }
  // Tick is due at next_tick, which any call may bring forward.
  void Tick();
  Time next_tick() const { return next_tick_; }
  // Sends the answers that tickets owe, and drops the sessions that are gone. Until then, pointers
  // from Find stay valid. Returns whether there was anything to do.
  bool Drain();

  // A connection to `peer` has been made, or made again.
  void Connect(const Profile& peer);
  void Receive(PeerId from, pb::Frame& frame, const Payload& chunk = {});
  // A peer is known to be lost or gone, sooner than its silence would show.
  void End(PeerId peer, PeerState state, std::string why);

  // Null for a peer that is unknown or gone.
  Session* Find(PeerId peer) const;
  Session* Find(PeerId peer, std::uint64_t epoch) const;
  const std::map<PeerId, std::unique_ptr<Session>>& sessions() const { return sessions_; }

  // The session must be up, and the caller must have taken the credit.
  EntryId Send(Session& session, Post post);
  // Puts a gap in the place of a send, or passes on the cancel that ended it.
  void Send(Session& session, const FailedSend& failed);

  std::optional<InboundMessage> Take(const Filter& filter);
  // Undoes the Take of a message.
  void PutBack(InboundMessage letter);
  // Tells its sender that a message which was delivered will never be read.
  void ReportUnread(const InboundMessage& letter, const Error& error);
  // Null for a request that has had no message within `ttl`.
  std::vector<Party>* PartiesOf(std::string_view request_id) { return touched_.Find(request_id); }
  const Inbox& inbox() const { return inbox_; }
  std::size_t Discard(std::string_view request_id);
  void Cancel(const std::string& request_id) { Cancel(request_id, 0); }
  // The error for using this request, if it has been cancelled.
  std::optional<Error> Cancellation(std::string_view request_id) const;

  Tickets& tickets() { return tickets_; }
  const Tickets& tickets() const { return tickets_; }
  // Each Grant ends in one of these. Reply fills in the post's `call`.
  void Reply(Session& session, const Grant& grant, Post post);
  void Deny(const Grant& grant, const Error& error);

  // Calls a ticket's owner, and returns the call's id.
  std::uint64_t Call(Session& session, Ask ask);
  // The answer, once there is one, which ends the call. A gap is its failure; a success with no
  // tensors has no contents.
  std::optional<InboundMessage> TakeAnswer(std::uint64_t call);
  void Abandon(std::uint64_t call);
  // Keeps the answer to a get that its caller did not take, for the same get to find within `ttl`.
  // The owner has counted this reader, so it may have no other copy.
  void KeepForRetry(Ask ask, InboundMessage answer);

  // Tells each sender which of its messages are unread, and says goodbye to every peer. Each
  // session is gone once its peer has answered.
  void SayBye();
  // Ends every session and drops every letter.
  void Close();

  const Profile& self() const { return self_; }
  // Changes whenever something may have happened that a caller is waiting for.
  std::uint64_t activity() const { return activity_; }
  const Counts& counts() const { return counts_; }
  std::size_t tracked_requests() const { return cancelled_.size() + touched_.size(); }

 private:
  struct PendingCall {
    PeerId owner = 0;
    Ask ask;
    std::optional<InboundMessage> answer;
  };
  struct KeptAnswer {
    Ask ask;
    InboundMessage answer;
    Time expires;
  };

  void Arm(Time when) override;
  std::optional<Error> Screen(const InboundMessage& letter) override;
  void Deliver(InboundMessage letter) override;
  void Control(Session& session, const pb::Entry& entry) override;
  void OnState(Session& session) override;

  Session& Open(const Profile& peer);
  void ForgetOldestLost();
  void Cancel(const std::string& request_id, PeerId told_by);
  static void SendCancel(Session& session, const std::string& request_id);
  void Touch(std::string_view request_id, PeerId peer, bool is_sender);
  std::optional<InboundMessage> TakeUnknownLoss(const Filter& filter);
  void ReturnCredit(InboundMessage& letter);
  void Expire(InboundMessage& letter);
  PendingCall* FindCall(std::uint64_t call, PeerId owner);
  void FailCalls(Session& session);
  void SendAnswer(PeerId to, std::uint64_t epoch, std::uint64_t call,
                  const std::optional<Error>& failure);

  const Profile self_;
  const Duration ttl_;
  Host& host_;
  Time now_;
  Time next_tick_ = base::kNever;
  std::uint64_t last_epoch_ = 0;
  std::uint64_t last_call_ = 0;
  std::uint64_t activity_ = 0;
  bool any_gone_ = false;
  Counts counts_;

  std::map<PeerId, std::unique_ptr<Session>> sessions_;
  Inbox inbox_;
  UnknownLosses unknown_losses_{ttl_};
  Tickets tickets_;
  std::map<std::uint64_t, PendingCall> calls_;
  std::list<KeptAnswer> kept_;  // Oldest first.
  ExpiringMap<bool> cancelled_;
  ExpiringMap<std::vector<Party>> touched_;  // By request.
  ExpiringMap<bool> forgotten_;              // By instance.
};

}  // namespace tensorferry::protocol
