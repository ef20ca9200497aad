#include "transport/zmq/zmq_transport.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "protocol/codec.h"
#include "tensorferry/wire/v1/wire.pb.h"

namespace tensorferry::transport {
namespace {

using protocol::PeerId;
using protocol::PeerState;

constexpr std::size_t kEntriesPerTurn = 256;
constexpr std::size_t kMaxAskedForHello = 1024;
constexpr std::size_t kMaxSessions = 4096;

// How long an address is dialled after the last call for it, and after its peer was last up.
constexpr Duration kWantedFor = std::chrono::seconds(5);
constexpr Duration kMissedFor = std::chrono::seconds(60);

// After this many pings missed, a new connection is tried: TCP's own retries back off too far.
constexpr int kSuspiciousPings = 3;

}  // namespace

ZmqTransport::ZmqTransport(Presence& presence, io::Poller& poller, protocol::SessionTable& sessions,
                           OnPeerMalformed on_malformed)
    : presence_(presence),
      sessions_(sessions),
      on_malformed_(std::move(on_malformed)),
      context_(poller, presence.keys(), sessions.self().peer_timeout,
               [this](std::string_view why) { on_malformed_(0, why); }),
      incoming_frame_(std::make_unique<pb::Frame>()),
      outgoing_batch_(std::make_unique<pb::Frame>()) {
  const auto listen = [&](std::optional<ZmqSocket>& router, io::Fd listener, bool tcp) {
    if (!listener) return;
    router.emplace(context_, std::move(listener), tcp,
                   [this, &router] { Pump(*router, nullptr, nullptr); });
  };
  Presence::NamedListeners named = presence.ListenByName();
  gate_.emplace(std::move(named.gate), poller);
  listen(local_router_, std::move(named.local), false);
  listen(tcp_router_, presence.TakeTcpListener(), true);
  run_dir_keeper_.emplace(presence, poller, *local_router_);
}

ZmqTransport::~ZmqTransport() = default;

PeerId ZmqTransport::Dial(const Address& address) {
  std::string text = address.ToString();
  auto found = dialers_.find(text);
  if (found == dialers_.end()) {
    auto dialer = std::make_unique<Dialer>(
        address, context_, presence_.run_dir(), sessions_.self().peer_timeout,
        [this](Dialer& own, Dialer::Socket& dialed) { Pump(*dialed.socket, &own, &dialed); },
        [this] { wants_tick_ = true; });
    dialer->Restart(sessions_.now());
    found = dialers_.emplace(std::move(text), std::move(dialer)).first;
    wants_tick_ = true;
  }
  Dialer& dialer = *found->second;
  dialer.WantUntil(sessions_.now() + kWantedFor);
  return PeerAt(dialer);
}

PeerId ZmqTransport::LastPeerAt(const Address& address) const {
  const PeerId* peer = last_peers_.Find(address.ToString());
  return peer != nullptr ? *peer : 0;
}

std::string ZmqTransport::TroubleAt(const Address& address) const {
  const auto found = dialers_.find(address.ToString());
  return found == dialers_.end() ? "" : found->second->trouble();
}

TcpContact ZmqTransport::ContactWith(PeerId peer) const {
  const std::vector<const ZmqSocket*> sockets = connections_.SocketsOf(peer);
  const auto is_used = [&](const std::optional<ZmqSocket>& socket) {
    return socket && std::ranges::count(sockets, &*socket) != 0;
  };
  TcpContact contact{.has_dialled_us = is_used(tcp_router_)};
  for (const auto& [address, dialer] : dialers_) {
    if (!dialer->host().empty() &&
        std::ranges::any_of(dialer->sockets(), is_used, &Dialer::Socket::socket)) {
      contact.dialled_host = dialer->host();
    }
  }
  return contact;
}

PeerId ZmqTransport::PeerAt(Dialer& dialer) const {
  std::optional<ZmqSocket>& control = dialer.sockets()[0].socket;
  return control ? connections_.PeerAt({&*control}) : 0;
}

bool ZmqTransport::Send(PeerId to, const pb::Frame& frame, const protocol::Region* bytes) {
  const Connection* connection = bytes != nullptr ? connections_.Newest(to, true) : nullptr;
  if (connection == nullptr) connection = connections_.Newest(to, false);
  if (connection == nullptr) return false;
  if (connection->socket->Send(connection->route, frame, bytes)) return true;
  OnSendFailed(to, *connection);
  return false;
}

bool ZmqTransport::Send(PeerId to, const protocol::Batch& batch) {
  const Connection* connection = connections_.Newest(to, false);
  if (connection == nullptr) return false;
  protocol::Encode(batch, *outgoing_batch_);
  if (connection->socket->Send(connection->route, *outgoing_batch_, batch)) return true;
  OnSendFailed(to, *connection);
  return false;
}

// The peer's last frames may still be queued, so the connection stays bound. Pump sees to a dial.
void ZmqTransport::OnSendFailed(PeerId to, const Connection& connection) {
  if (connection.route.empty()) return;
  connections_.Mute(connection);
  Resume(to);
}

Transport::Progress ZmqTransport::Advance() {
  if (wants_tick_ || sessions_.now() >= next_tick_) next_tick_ = Tick();
  return Outlook();
}

// Has the session go on over whatever other connection there is. Not at once, since the session may
// be in the middle of a call.
void ZmqTransport::Resume(PeerId peer) {
  if (peer == 0) return;
  to_resume_.insert(peer);
  wants_tick_ = true;
}

void ZmqTransport::Pump(ZmqSocket& socket, Dialer* dialer, Dialer::Socket* dialed) {
  for (std::size_t count = 0; count < kEntriesPerTurn; ++count) {
    if (dialer != nullptr && dialer->retired()) return;
    const ZmqSocket::State state = socket.Poll();
    if (state.readable) {
      ReceiveOne(socket, dialer, dialed);
      count += incoming_frame_->batch().rows_size() / protocol::Batch::kRowWords;
      // A descriptor can be large, and nothing says that another frame will come.
      if (incoming_frame_->body_case() != pb::Frame::BODY_NOT_SET || count > 2 * kEntriesPerTurn) {
        *incoming_frame_ = pb::Frame();
      }
    } else if (dialer == nullptr || state.connected == dialed->greeted) {
      return;
    } else if (state.connected) {
      dialed->greeted = true;
      SayHello({&socket}, dialed->bulk, ++dialed->hellos);
    } else {
      OnBroken(*dialer, *dialed);
    }
  }
  socket.MarkReady();
}

void ZmqTransport::OnBroken(Dialer& dialer, Dialer::Socket& dialed) {
  dialed.greeted = false;
  const PeerId peer = connections_.Unbind({&*dialed.socket});
  if (!dialed.bulk) dialer.OnBroken(sessions_.now());
  wants_tick_ = true;
  Resume(peer);
}

void ZmqTransport::ReceiveOne(ZmqSocket& socket, Dialer* dialer, Dialer::Socket* dialed) {
  pb::Frame& frame = *incoming_frame_;
  ZmqSocket::Incoming incoming = socket.Receive(frame);
  const Connection connection{&socket, std::move(incoming.route)};
  const PeerId peer = connections_.PeerAt(connection);
  if (incoming.malformed != nullptr) {
    on_malformed_(peer, incoming.malformed);
  } else if (frame.has_hello()) {
    OnHello(connection, frame.hello(), dialer, dialed);
  } else if (frame.has_hello_required()) {
    // ZeroMQ has reconnected unseen, or the peer has forgotten us.
    if (dialer != nullptr && peer != 0) OnBroken(*dialer, *dialed);
  } else if (peer != 0) {
    if (frame.epoch() == 0) return on_malformed_(peer, "a frame belongs to no session");
    if (frame.has_channel() && retained_chunk_.Offer(incoming.bytes, sessions_.now()))
      wants_tick_ = true;
    sessions_.Receive(peer, frame, incoming.bytes);
  } else if (dialer == nullptr) {
    RequireHello(connection);
  }
}

void ZmqTransport::SayHello(const Connection& connection, bool bulk, std::uint64_t serial) {
  if (!greeting_) return;
  // A peer that cannot find our handoff socket would take us to be on another node for good.
  run_dir_keeper_->Restore();
  pb::Frame frame;
  protocol::Encode(sessions_.self(), *frame.mutable_hello());
  frame.mutable_hello()->set_bulk(bulk);
  frame.mutable_hello()->set_serial(serial);
  connection.socket->Send(connection.route, frame);
}

// Once only, so that a sender that never reads cannot grow our queue.
void ZmqTransport::RequireHello(const Connection& connection) {
  if (asked_for_hello_.size() >= kMaxAskedForHello) asked_for_hello_.clear();
  if (!asked_for_hello_.insert(connection).second) return;
  pb::Frame frame;
  frame.mutable_hello_required();
  connection.socket->Send(connection.route, frame);
}

void ZmqTransport::OnHello(const Connection& connection, const pb::Hello& hello, Dialer* dialer,
                           const Dialer::Socket* dialed) {
  if (!greeting_) return;
  const bool bulk = dialer != nullptr ? dialed->bulk : hello.bulk();
  // Even to another version, so that it can say so.
  if (dialer == nullptr) SayHello(connection, bulk, hello.serial());
  protocol::Profile profile;
  try {
    profile = protocol::Decode(hello);
    if (sessions_.all().size() >= kMaxSessions &&
        sessions_.Find(profile.peer.instance) == nullptr) {
      throw Exhausted(fmt::format("this endpoint has {} peers, which is the limit", kMaxSessions));
    }
  } catch (const Error& error) {
    if (dialer != nullptr) dialer->set_trouble(error.what());
    return on_malformed_(0, error.what());
  }
  // After an earlier hello's answer, this session's frames could follow the last hello to another
  // peer.
  if (dialer != nullptr && (!dialed->greeted || hello.serial() != dialed->hellos)) return;
  const PeerId peer = profile.peer.instance;
  asked_for_hello_.erase(connection);
  connections_.Bind(connection, peer, bulk);
  wants_tick_ = true;
  if (dialer != nullptr && !bulk) {
    const PeerId before = dialer->last_peer();
    dialer->OnAnswered(peer, sessions_.now());
    last_peers_.Touch(dialer->address().ToString(), sessions_.now()) = peer;
    if (before != 0 && before != peer)
      sessions_.End(before, PeerState::kGone, "has been restarted or replaced");
  }
  sessions_.Connect(profile);
}

void ZmqTransport::Disconnect(Dialer& dialer) {
  for (Dialer::Socket& dialed : dialer.sockets()) {
    if (dialed.socket) Resume(connections_.Unbind({&*dialed.socket}));
  }
}

void ZmqTransport::Forget(PeerId peer) {
  connections_.UnbindPeer(peer);
  for (auto it = dialers_.begin(); it != dialers_.end();) {
    if (it->second->last_peer() != peer) {
      ++it;
      continue;
    }
    Disconnect(*it->second);
    it->second->Retire();
    retired_.push_back(std::move(it->second));
    it = dialers_.erase(it);
    wants_tick_ = true;
  }
}

base::Time ZmqTransport::Maintain(Dialer& dialer) {
  const base::Time now = sessions_.now();
  const protocol::Session* session = sessions_.Find(dialer.last_peer());
  if (session != nullptr && session->state() == PeerState::kUp) dialer.WantUntil(now + kMissedFor);
  bool restart = dialer.AttemptIsOver(now);
  if (PeerAt(dialer) != 0 && session != nullptr) {
    // No network lies under a local connection: a silent peer is stopped, and may wake.
    if (dialer.address().is_local()) return base::kNever;
    const base::Time suspect = std::max(session->last_heard(), dialer.answered_at()) +
                               kSuspiciousPings * session->ping_interval();
    if (now < suspect || sessions_.is_tick_due()) return suspect;
    restart = true;
  }
  if (restart) {
    Disconnect(dialer);
    dialer.Restart(now);
  }
  return dialer.Advance(now);
}

base::Time ZmqTransport::Tick() {
  retired_.clear();
  base::Time next =
      std::min(run_dir_keeper_->Tick(sessions_.now()), retained_chunk_.Tick(sessions_.now()));
  for (auto it = dialers_.begin(); it != dialers_.end();) {
    Dialer& dialer = *it->second;
    next = std::min(next, Maintain(dialer));
    if (PeerAt(dialer) != 0 || sessions_.now() < dialer.wanted_until()) {
      ++it;
      continue;
    }
    Disconnect(dialer);
    it = dialers_.erase(it);
  }
  wants_tick_ = false;
  for (const PeerId peer : std::exchange(to_resume_, {})) {
    protocol::Session* session = sessions_.Find(peer);
    if (session != nullptr && connections_.Newest(peer, false) != nullptr) session->Reconnected();
  }
  return next;
}

}  // namespace tensorferry::transport
