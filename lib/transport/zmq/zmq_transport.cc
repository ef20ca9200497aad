#include "transport/zmq/zmq_transport.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "protocol/codec.h"
#include "protocol/scratch_frame.h"

namespace tensorferry::transport {
namespace {

using protocol::PeerId;
using protocol::PeerState;

constexpr int kFramesPerTurn = 256;
constexpr std::size_t kMaxStrangers = 1024;
constexpr std::size_t kMaxSessions = 4096;

// How long an address is dialled after the last call for it, and after its peer was last up.
constexpr Duration kWantedFor = std::chrono::seconds(5);
constexpr Duration kMissedFor = std::chrono::seconds(60);

// After this many pings missed, a new connection is tried: TCP's own retries back off too far.
constexpr int kSuspiciousPings = 3;

}  // namespace

ZmqTransport::ZmqTransport(Presence& presence, io::Poller& poller, protocol::Node& node,
                           OnPeerMalformed on_malformed)
    : presence_(presence),
      node_(node),
      on_malformed_(std::move(on_malformed)),
      gate_(presence.TakeGateListener(), poller),
      context_(poller, presence.keys(), node.self().peer_timeout,
               [this](std::string_view why) { on_malformed_(0, why); }) {
  const auto listen = [&](std::optional<ZmqSocket>& router, io::Fd listener, bool tcp) {
    if (!listener) return;
    router.emplace(context_, std::move(listener), tcp,
                   [this, &router] { Pump(*router, nullptr, nullptr); });
  };
  listen(local_router_, presence.TakeLocalListener(), false);
  listen(tcp_router_, presence.TakeTcpListener(), true);
  run_dir_keeper_.emplace(presence, poller, *local_router_);
}

ZmqTransport::Progress ZmqTransport::Reach(const Address& address) {
  std::string text = address.ToString();
  auto found = dials_.find(text);
  if (found == dials_.end()) {
    auto dial = std::make_unique<Dialer>(
        address, context_, presence_.run_dir(), node_.self().peer_timeout,
        [this](Dialer& own, Dialer::Socket& dialed) { Pump(*dialed.socket, &own, &dialed); },
        [this] { wants_tick_ = true; });
    dial->Restart(node_.now());
    found = dials_.emplace(std::move(text), std::move(dial)).first;
    wants_tick_ = true;
  }
  Dialer& dial = *found->second;
  dial.WantUntil(node_.now() + kWantedFor);
  return {PeerAt(dial), dial.trouble()};
}

PeerId ZmqTransport::LastPeerAt(const Address& address) const {
  const PeerId* peer = last_peers_.Find(address.ToString());
  return peer != nullptr ? *peer : 0;
}

std::string ZmqTransport::TroubleAt(const Address& address) const {
  const auto found = dials_.find(address.ToString());
  return found == dials_.end() ? "" : found->second->trouble();
}

PeerId ZmqTransport::PeerAt(Dialer& dial) const {
  std::optional<ZmqSocket>& control = dial.sockets()[0].socket;
  return control ? connections_.PeerAt({&*control}) : 0;
}

void ZmqTransport::Transmit(PeerId to, const pb::Frame& frame, const protocol::Payload* chunk) {
  const Connection* connection = chunk != nullptr ? connections_.Newest(to, true) : nullptr;
  if (connection == nullptr) connection = connections_.Newest(to, false);
  if (connection == nullptr || connection->socket->Send(connection->route, frame, chunk)) return;
  // The peer's last frames may still be queued, so the connection stays bound. Pump sees to a dial.
  if (connection->route.empty()) return;
  connections_.Mute(*connection);
  Resume(to);
}

// Has the session go on over whatever other connection there is. Not at once, since the Node may
// be in the middle of a call.
void ZmqTransport::Resume(PeerId peer) {
  if (peer == 0) return;
  to_resume_.insert(peer);
  wants_tick_ = true;
}

void ZmqTransport::Pump(ZmqSocket& socket, Dialer* dial, Dialer::Socket* dialed) {
  for (int count = 0; count < kFramesPerTurn; ++count) {
    if (dial != nullptr && dial->retired()) return;
    const ZmqSocket::State state = socket.Poll();
    if (state.readable) {
      ReceiveOne(socket, dial, dialed);
    } else if (dial == nullptr || state.connected == dialed->greeted) {
      return;
    } else if (state.connected) {
      dialed->greeted = true;
      SayHello({&socket}, dialed->bulk);
    } else {
      OnBroken(*dial, *dialed);
    }
  }
  socket.MarkReady();
}

void ZmqTransport::OnBroken(Dialer& dial, Dialer::Socket& dialed) {
  dialed.greeted = false;
  const PeerId peer = connections_.Unbind({&*dialed.socket});
  if (!dialed.bulk) dial.OnBroken(node_.now());
  wants_tick_ = true;
  Resume(peer);
}

void ZmqTransport::ReceiveOne(ZmqSocket& socket, Dialer* dial, Dialer::Socket* dialed) {
  protocol::ScratchFrame scratch;
  pb::Frame& frame = *scratch;
  ZmqSocket::Incoming incoming = socket.Receive(frame);
  const Connection connection{&socket, std::move(incoming.route)};
  const PeerId peer = connections_.PeerAt(connection);
  if (incoming.malformed != nullptr) {
    on_malformed_(peer, incoming.malformed);
  } else if (frame.has_hello()) {
    OnHello(connection, frame.hello(), dial, dial != nullptr ? dialed->bulk : frame.hello().bulk());
  } else if (frame.has_stranger()) {
    // ZeroMQ has reconnected unseen, or the peer has forgotten us.
    if (dial != nullptr && peer != 0) OnBroken(*dial, *dialed);
  } else if (peer != 0) {
    if (frame.epoch() == 0) return on_malformed_(peer, "a frame belongs to no session");
    if (retained_chunk_.Offer(incoming.chunk, node_.now())) wants_tick_ = true;
    node_.Receive(peer, frame, incoming.chunk);
  } else if (dial == nullptr) {
    SayStranger(connection);
  }
}

void ZmqTransport::SayHello(const Connection& connection, bool bulk) {
  if (!greeting_) return;
  // A peer that cannot find our handoff socket would take us to be on another node for good.
  run_dir_keeper_->Restore();
  pb::Frame frame;
  protocol::Encode(node_.self(), *frame.mutable_hello());
  frame.mutable_hello()->set_bulk(bulk);
  connection.socket->Send(connection.route, frame);
}

// Once only, so that a sender that never reads cannot grow our queue.
void ZmqTransport::SayStranger(const Connection& connection) {
  if (told_stranger_.size() >= kMaxStrangers) told_stranger_.clear();
  if (!told_stranger_.insert(connection).second) return;
  pb::Frame frame;
  frame.mutable_stranger();
  connection.socket->Send(connection.route, frame);
}

void ZmqTransport::OnHello(const Connection& connection, const pb::Hello& hello, Dialer* dial,
                           bool bulk) {
  if (!greeting_) return;
  if (dial == nullptr)
    SayHello(connection, bulk);  // Even to another version, so that it can say so.
  protocol::Profile profile;
  try {
    profile = protocol::Decode(hello);
    if (node_.sessions().size() >= kMaxSessions && node_.Find(profile.peer.instance) == nullptr) {
      throw Exhausted(fmt::format("this endpoint has {} peers, which is the limit", kMaxSessions));
    }
  } catch (const Error& error) {
    if (dial != nullptr) dial->set_trouble(error.what());
    return on_malformed_(0, error.what());
  }
  const PeerId peer = profile.peer.instance;
  told_stranger_.erase(connection);
  connections_.Bind(connection, peer, bulk);
  wants_tick_ = true;
  if (dial != nullptr && !bulk) {
    const PeerId before = dial->last_peer();
    dial->OnAnswered(peer, node_.now());
    last_peers_.Touch(dial->address().ToString(), node_.now()) = peer;
    if (before != 0 && before != peer)
      node_.End(before, PeerState::kGone, "has been restarted or replaced");
  }
  node_.Connect(profile);
}

void ZmqTransport::Disconnect(Dialer& dial) {
  for (Dialer::Socket& dialed : dial.sockets()) {
    if (dialed.socket) Resume(connections_.Unbind({&*dialed.socket}));
  }
}

void ZmqTransport::Forget(PeerId peer) {
  connections_.UnbindPeer(peer);
  for (auto it = dials_.begin(); it != dials_.end();) {
    if (it->second->last_peer() != peer) {
      ++it;
      continue;
    }
    Disconnect(*it->second);
    it->second->Retire();
    retired_.push_back(std::move(it->second));
    it = dials_.erase(it);
    wants_tick_ = true;
  }
}

base::Time ZmqTransport::Tend(Dialer& dial) {
  const base::Time now = node_.now();
  const protocol::Session* session = node_.Find(dial.last_peer());
  if (session != nullptr && session->state() == PeerState::kUp) dial.WantUntil(now + kMissedFor);
  bool restart = dial.AttemptIsOver(now);
  if (PeerAt(dial) != 0 && session != nullptr) {
    // No network lies under a local connection: a silent peer is stopped, and may wake.
    if (dial.address().is_local()) return base::kNever;
    const base::Time suspect = std::max(session->last_heard(), dial.answered_at()) +
                               kSuspiciousPings * session->ping_interval();
    if (now < suspect) return suspect;
    restart = true;
  }
  if (restart) {
    Disconnect(dial);
    dial.Restart(now);
  }
  return dial.Advance(now);
}

base::Time ZmqTransport::Tick() {
  retired_.clear();
  base::Time next = std::min(run_dir_keeper_->Tick(node_.now()), retained_chunk_.Tick(node_.now()));
  for (auto it = dials_.begin(); it != dials_.end();) {
    Dialer& dial = *it->second;
    next = std::min(next, Tend(dial));
    if (PeerAt(dial) != 0 || node_.now() < dial.wanted_until()) {
      ++it;
      continue;
    }
    Disconnect(dial);
    it = dials_.erase(it);
  }
  wants_tick_ = false;
  for (const PeerId peer : std::exchange(to_resume_, {})) {
    protocol::Session* session = node_.Find(peer);
    if (session != nullptr && connections_.Newest(peer, false) != nullptr) session->Reconnected();
  }
  return next;
}

}  // namespace tensorferry::transport
