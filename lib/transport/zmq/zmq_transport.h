#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "protocol/session/session_table.h"
#include "transport/address.h"
#include "transport/presence.h"
#include "transport/transport.h"
#include "transport/zmq/connect_gate.h"
#include "transport/zmq/connections.h"
#include "transport/zmq/dialer.h"
#include "transport/zmq/retained_chunk.h"
#include "transport/zmq/run_dir_keeper.h"
#include "transport/zmq/zmq_socket.h"

namespace tensorferry::transport {

// Frames over ZeroMQ. It is also the transport that finds peers: it dials addresses and exchanges
// hellos. Frames go over each peer's newest connection.
class ZmqTransport final : public Transport {
 public:
  ZmqTransport(Presence& presence, io::Poller& poller, protocol::SessionTable& sessions,
               OnPeerMalformed on_malformed);
  ~ZmqTransport() override;

  bool Send(protocol::PeerId to, const pb::Frame& frame, const protocol::Region* bytes) override;
  bool Send(protocol::PeerId to, const protocol::Batch& batch) override;
  Progress Advance() override;
  Progress Outlook() const override { return {wants_tick_, next_tick_}; }
  void Forget(protocol::PeerId peer) override;

  // Dials `address`, and keeps at it for some seconds more. Returns who answers there now, or 0.
  protocol::PeerId Dial(const Address& address);
  // Who last answered at `address`, or 0. It does not dial.
  protocol::PeerId LastPeerAt(const Address& address) const;
  // Why there is no connection to `address`, if it is being dialled and that is known.
  std::string TroubleAt(const Address& address) const;
  TcpContact ContactWith(protocol::PeerId peer) const;
  bool IsConnected(protocol::PeerId peer) { return connections_.Newest(peer, false) != nullptr; }

  // Rises whenever a connection is made or lost.
  std::uint64_t connection_changes() const { return connections_.changes(); }
  // Answers no more hellos.
  void StopGreeting() { greeting_ = false; }

 private:
  void Pump(ZmqSocket& socket, Dialer* dialer, Dialer::Socket* dialed);
  void ReceiveOne(ZmqSocket& socket, Dialer* dialer, Dialer::Socket* dialed);
  void OnHello(const Connection& connection, const pb::Hello& hello, Dialer* dialer,
               const Dialer::Socket* dialed);
  void OnBroken(Dialer& dialer, Dialer::Socket& dialed);
  void SayHello(const Connection& connection, bool bulk, std::uint64_t serial);
  void RequireHello(const Connection& connection);
  void OnSendFailed(protocol::PeerId to, const Connection& connection);
  void Resume(protocol::PeerId peer);
  protocol::PeerId PeerAt(Dialer& dialer) const;
  void Disconnect(Dialer& dialer);
  base::Time Maintain(Dialer& dialer);
  base::Time Tick();

  Presence& presence_;
  protocol::SessionTable& sessions_;
  OnPeerMalformed on_malformed_;
  ZmqContext context_;
  std::optional<ConnectGate> gate_;
  std::optional<ZmqSocket> local_router_;
  std::optional<ZmqSocket> tcp_router_;
  std::optional<RunDirKeeper> run_dir_keeper_;
  RetainedChunk retained_chunk_;
  // These are kept for their memory.
  const std::unique_ptr<pb::Frame> incoming_frame_;
  const std::unique_ptr<pb::Frame> outgoing_batch_;
  std::map<std::string, std::unique_ptr<Dialer>> dialers_;
  std::vector<std::unique_ptr<Dialer>> retired_;  // Until the next Tick: one may be in its handler.
  // By address. It outlives the dialer, so that a peer that has gone is still known by it.
  protocol::ExpiringMap<protocol::PeerId> last_peers_{8192, Duration::max()};
  Connections connections_;
  std::set<Connection> asked_for_hello_;
  std::set<protocol::PeerId> to_resume_;
  bool greeting_ = true;
  bool wants_tick_ = true;
  base::Time next_tick_ = base::kNever;
};

}  // namespace tensorferry::transport
