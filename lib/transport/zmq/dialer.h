#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/clock.h"
#include "io/run_dir.h"
#include "protocol/messages.h"
#include "transport/address.h"
#include "transport/zmq/connect_gate.h"
#include "transport/zmq/zmq_socket.h"

namespace tensorferry::transport {

// Our attempts to be connected to one address. Each looks the host up afresh, and tries the next
// of its numeric addresses and of the keys that it may have.
class Dialer {
 public:
  struct Socket {
    std::optional<ZmqSocket> socket;
    bool bulk = false;
    bool greeted = false;      // We have said hello on the present connection.
    std::uint64_t hellos = 0;  // The serial of the last.
  };

  Dialer(Address address, ZmqContext& context, const io::RunDir& run_dir, Duration peer_timeout,
         std::function<void(Dialer&, Socket&)> on_ready, std::function<void()> on_attempt_over);

  const Address& address() const { return address_; }
  // Numeric: the one that its sockets are for. Empty for a local address.
  const std::string& host() const { return host_; }
  // Control, and over TCP also bulk.
  std::array<Socket, 2>& sockets() { return sockets_; }

  // Closes the sockets and starts the next attempt.
  void Restart(base::Time now);
  // Opens the sockets, once the host has been looked up. Returns when it is next needed: at the end
  // of this attempt, or to check on the look-up.
  base::Time Advance(base::Time now);
  bool AttemptIsOver(base::Time now) const { return !lookup_ && now >= attempt_ends_; }

  // The peer has answered.
  void OnAnswered(protocol::PeerId peer, base::Time now);
  base::Time answered_at() const { return answered_at_; }
  // The connection has broken. Over TCP, ZeroMQ is making another.
  void OnBroken(base::Time now);

  // No longer in use, and about to be destroyed.
  void Retire() { retired_ = true; }
  bool retired() const { return retired_; }

  protocol::PeerId last_peer() const { return last_peer_; }
  base::Time wanted_until() const { return wanted_until_; }
  void WantUntil(base::Time when) { wanted_until_ = std::max(wanted_until_, when); }

  // Why there is no connection, as far as is known.
  std::string trouble() const;
  void set_trouble(std::string trouble) { trouble_ = std::move(trouble); }

 private:
  struct Lookup;

  void AskGateAndOpen(base::Time now);
  void Open(const std::vector<std::string>& hosts, base::Time now);

  const Address address_;
  ZmqContext& context_;
  const io::RunDir& run_dir_;
  const Duration longest_attempt_;
  const std::function<void(Dialer&, Socket&)> on_ready_;
  const std::function<void()> on_attempt_over_;  // Sooner than Advance had said.

  std::array<Socket, 2> sockets_;
  std::string host_;
  std::optional<ConnectRequest> connect_request_;
  Duration gate_interval_;
  std::shared_ptr<Lookup> lookup_;
  std::size_t candidate_ = 0;  // Of the next attempt.
  std::size_t failures_ = 0;
  base::Time attempt_ends_;
  base::Time wanted_until_;
  base::Time answered_at_;
  bool retired_ = false;
  bool lacked_descriptors_ = false;  // At the last knock.
  protocol::PeerId last_peer_ = 0;
  std::string trouble_;
};

}  // namespace tensorferry::transport
