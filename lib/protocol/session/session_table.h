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
  // A peer is known to be lost or gone, sooner than its silence would show.
  void End(PeerId peer, PeerState state, std::string why);

  // Null for a peer that is unknown or gone. The pointer is valid until DropGone.
  Session* Find(PeerId peer) const;
  Session* Find(PeerId peer, std::uint64_t epoch) const;
  const std::map<PeerId, std::unique_ptr<Session>>& all() const { return sessions_; }

  // `pause` is as for Session::Tick.
  void Tick(Duration pause);
  // Must be told when a session has gone.
  void OnGone(const Session& session);
  // Returns whether there was any to drop.
  bool DropGone();

  const Profile& self() const { return context_.self; }
  Time now() const { return context_.now; }
  std::uint64_t connections() const { return connections_; }  // Counts the calls of Connect.

 private:
  Session& Open(const Profile& peer);
  void ForgetOldestLost();

  Context& context_;
  Session::Listener& listener_;
  std::map<PeerId, std::unique_ptr<Session>> sessions_;
  ExpiringMap<bool> forgotten_;  // By instance.
  std::uint64_t last_epoch_ = 0;
  std::uint64_t connections_ = 0;
  bool any_gone_ = false;
};

}  // namespace tensorferry::protocol
