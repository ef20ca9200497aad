#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "protocol/expiring_map.h"
#include "protocol/session/session.h"

namespace tensorferry::protocol {

// An endpoint's sessions, one for each peer. Transports give it the hellos and frames that arrive.
class SessionTable {
 public:
  SessionTable(Context& context, Session::Listener& listener);

  // A connection to `peer` has been made, or made again.
  void Connect(const Profile& peer);
  void Receive(PeerId from, pb::Frame& frame, const Region& bytes = {});
  void Receive(PeerId from, const Batch& batch);
  // A peer is known to be lost or gone, sooner than its silence would show.
  void End(PeerId peer, PeerState state, std::string why);

  // Null for a peer that is unknown or gone. The pointer is valid until DropGone.
  Session* Find(PeerId peer) const {
    if (last_found_ == nullptr || last_found_->id() != peer) {
      const auto found = sessions_.find(peer);
      if (found == sessions_.end()) return nullptr;
      last_found_ = found->second.get();
    }
    return last_found_->state() == PeerState::kGone ? nullptr : last_found_;
  }
  Session* Find(PeerId peer, std::uint64_t epoch) const {
    Session* session = Find(peer);
    return session != nullptr && session->epoch() == epoch ? session : nullptr;
  }
  const std::map<PeerId, std::unique_ptr<Session>>& all() const { return sessions_; }

  // `pause` is as for Session::Tick.
  void Tick(Duration pause);
  // Must be told when a session has gone.
  void OnGone(const Session& session);
  void DropGone();
  bool any_gone() const { return any_gone_; }

  const Profile& self() const { return context_.self; }
  Time now() const { return context_.now; }
  // Until that tick, the time for which this process was stopped counts as its peers' silence.
  bool is_tick_due() const { return context_.now >= context_.next_tick; }
  std::uint64_t connections() const { return connections_; }  // Counts the calls of Connect.

 private:
  Session& Open(const Profile& peer);
  Session* SessionFor(PeerId from, const FrameHead& head);
  void ForgetOldestLost();

  Context& context_;
  Session::Listener& listener_;
  std::map<PeerId, std::unique_ptr<Session>> sessions_;
  mutable Session* last_found_ = nullptr;
  ExpiringMap<bool> forgotten_;  // By instance.
  Batch decoded_;                // Only for its memory.
  std::uint64_t last_epoch_ = 0;
  std::uint64_t connections_ = 0;
  bool any_gone_ = false;
};

}  // namespace tensorferry::protocol
