#include "transport/zmq/zmq_socket.h"

#include <fmt/core.h>
#include <zmq.hpp>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <mutex>
#include <utility>
#include <vector>

#include "base/thread.h"
#include "io/descriptor_limit.h"
#include "protocol/limits.h"
#include "tensorferry/wire/v1/wire.pb.h"
#include "transport/sockets.h"
#include "transport/zmq/socket_monitor.h"
#include "transport/zmq/zmq_calls.h"

namespace tensorferry::transport {
namespace {

constexpr int kMaxSockets = 8192;  // A dial takes up to four.
constexpr int kLingerMs = 100;     // For a last goodbye to leave.
constexpr int kNeverMs = 1'000'000'000;

// With a descriptor given, only the scheme matters.
constexpr const char* kGivenTcp = "tcp://127.0.0.1:1";
constexpr const char* kGivenUnix = "ipc://given";

// ZeroMQ reads the bytes in place, and drops its hold on them from its own thread.
zmq::message_t WithoutCopy(const protocol::Region& payload) {
  auto hold = std::make_unique<protocol::Region>(payload);
  zmq::message_t part(
      payload.data, payload.size,
      [](void*, void* held) { delete static_cast<protocol::Region*>(held); }, hold.get());
  static_cast<void>(hold.release());
  return part;
}

struct ContextStart {
  std::mutex mutex;
};

// ZeroMQ starts its threads with the first socket, and aborts the process if it cannot.
std::unique_ptr<zmq::context_t> StartContext() {
  // One more of each than it takes, since the endpoint needs them next.
  constexpr std::size_t kDescriptors = 7;
  constexpr int kThreads = 3;
  const std::lock_guard one_at_a_time(base::PerProcess<ContextStart>().mutex);
  io::RequireDescriptors(kDescriptors, "start ZeroMQ");
  base::RequireThreads("ZeroMQ", kThreads);
  auto context = std::make_unique<zmq::context_t>(1, kMaxSockets);
  const zmq::socket_t first(*context, zmq::socket_type::pair);
  return context;
}

[[noreturn]] void Exhaust(const zmq::error_t& error) {
  throw Exhausted(fmt::format("cannot make a ZeroMQ socket: {}", error.what()));
}

}  // namespace

ZmqContext::ZmqContext(io::Poller& poller, const std::optional<Keys>& keys, Duration peer_timeout,
                       std::function<void(std::string_view)> on_refused) try
    : poller_(poller),
      keys_(keys),
      peer_timeout_(peer_timeout),
      on_refused_(std::move(on_refused)),
      context_(StartContext()) {
  if (!keys_) return;
  // Without this handler, CURVE would admit any client that knows our public key.
  zap_ = std::make_unique<zmq::socket_t>(*context_, zmq::socket_type::rep);
  zap_->set(zmq::sockopt::linger, 0);
  zap_->bind("inproc://zeromq.zap.01");
  zap_watch_.emplace(poller, zap_->get(zmq::sockopt::fd), false, [this] { Authenticate(); });
} catch (const zmq::error_t& error) {
  Exhaust(error);
}

ZmqContext::~ZmqContext() = default;

void ZmqContext::Authenticate() {
  enum Part : std::uint8_t { kVersion, kRequest, kDomain, kAddress, kIdentity, kMechanism, kKey };
  while ((Events(*zap_) & ZMQ_POLLIN) != 0) {
    std::vector<std::string> request;
    for (bool more = true; more;) {
      const zmq::message_t part = ReceivePart(*zap_);
      more = part.more();
      request.push_back(part.to_string());
    }
    request.resize(kKey + 1);
    Key key{};
    std::memcpy(key.data(), request[kKey].data(), std::min(key.size(), request[kKey].size()));
    const bool allowed = request[kMechanism] == "CURVE" && keys_->Allows(key);
    if (!allowed) {
      on_refused_(fmt::format("the key {} of a client at {} is not in curve.allow", ToHex(key),
                              request[kAddress]));
    }
    const std::array<std::string_view, 6> reply = {
        "1.0", request[kRequest], allowed ? "200" : "400", "", "", ""};
    for (const std::string_view& part : reply)
      SendPart(*zap_, zmq::message_t(part), &part != &reply.back());
  }
}

ZmqSocket::ZmqSocket(ZmqContext& context, io::Fd listener, bool tcp, std::function<void()> on_ready)
    : is_router_(true), listener_(std::move(listener)) {
  if (tcp) fork_closer_.emplace(ForkCloser::Side::kLocal, BoundAddress(listener_));
  const auto bind = [&] {
    socket_->set(zmq::sockopt::router_mandatory, true);
    if (const auto& keys = context.keys_; tcp && keys) {
      socket_->set(zmq::sockopt::curve_server, true);
      socket_->set(zmq::sockopt::curve_secretkey, zmq::buffer(keys->own.secret));
      socket_->set(zmq::sockopt::zap_domain, "tensorferry");
    }
    if (tcp) ReportFailedHandshakes(context);
    // We bind for ourselves: ZeroMQ would steal a path in use, and a forked child would keep the
    // port.
    socket_->set(zmq::sockopt::use_fd, listener_.get());
    Uninterrupted([&] { socket_->bind(tcp ? kGivenTcp : kGivenUnix); });
  };
  Open(context, tcp, bind, std::move(on_ready));
}

ZmqSocket::ZmqSocket(ZmqContext& context, const std::string& endpoint,
                     const std::optional<Key>& server_key, bool keeps_unread,
                     std::function<void()> on_ready)
    : is_router_(false) {
  const bool tcp = endpoint.starts_with("tcp:");
  if (tcp)
    fork_closer_.emplace(ForkCloser::Side::kRemote, NumericAddress(Address::ParseTcp(endpoint)));
  const auto connect = [&] {
    // With ZMQ_IMMEDIATE, "writable" means "connected", but a break drops the unread frames.
    socket_->set(zmq::sockopt::immediate, !keeps_unread);
    if (keeps_unread) FollowConnection(context);
    // Each local connection needs a knock of its own: see ConnectGate.
    socket_->set(zmq::sockopt::reconnect_ivl, tcp ? 5 : kNeverMs);
    socket_->set(zmq::sockopt::reconnect_ivl_max, tcp ? 100 : 0);
    socket_->set(zmq::sockopt::ipv6, endpoint.starts_with("tcp://["));
    if (const auto& keys = context.keys_; keys && server_key) {
      socket_->set(zmq::sockopt::curve_serverkey, zmq::buffer(*server_key));
      socket_->set(zmq::sockopt::curve_publickey, zmq::buffer(keys->own.public_key));
      socket_->set(zmq::sockopt::curve_secretkey, zmq::buffer(keys->own.secret));
    }
    Uninterrupted([&] { socket_->connect(endpoint); });
  };
  Open(context, tcp, connect, std::move(on_ready));
}

void ZmqSocket::Open(ZmqContext& context, bool tcp, const std::function<void()>& attach,
                     std::function<void()> on_ready) try {
  socket_ = std::make_unique<zmq::socket_t>(
      *context.context_, is_router_ ? zmq::socket_type::router : zmq::socket_type::dealer);
  socket_->set(zmq::sockopt::linger, kLingerMs);
  socket_->set(zmq::sockopt::sndhwm, 0);  // Credits and pulls bound what we queue.
  socket_->set(zmq::sockopt::maxmsgsize, static_cast<std::int64_t>(protocol::kMaxFrameBytes));
  if (tcp) {
    // Not ZeroMQ's heartbeats, which abort the process when its receive queue is full.
    socket_->set(zmq::sockopt::tcp_keepalive, 1);
    socket_->set(zmq::sockopt::tcp_keepalive_idle, 30);
    socket_->set(zmq::sockopt::tcp_keepalive_intvl, 10);
    // Ends a connection whose queued chunks would hold their slots for as long as TCP retries.
    const auto timeout =
        std::chrono::ceil<std::chrono::milliseconds>(context.peer_timeout_).count();
    socket_->set(zmq::sockopt::tcp_maxrt,
                 static_cast<int>(std::clamp<std::int64_t>(2 * timeout, 1000, 3'600'000)));
  }
  watch_.emplace(context.poller_, socket_->get(zmq::sockopt::fd), true, std::move(on_ready));
  attach();
} catch (const zmq::error_t& error) {
  Exhaust(error);
}

void ZmqSocket::ReportFailedHandshakes(ZmqContext& context) {
  monitor_ = std::make_unique<SocketMonitor>(
      *context.context_, context.poller_, *socket_, FailedHandshakes::kEvents,
      [&context, failures = FailedHandshakes()](std::uint16_t event, int fd) mutable {
        if (!failures.Note(event, fd)) return;
        context.on_refused_(
            context.keys_
                ? "a client failed its handshake: it has no CURVE, or expects another key here"
                : "a client failed its handshake: it may expect CURVE, which is off here");
      });
}

void ZmqSocket::FollowConnection(ZmqContext& context) {
  link_ = Link::kDown;
  monitor_ = std::make_unique<SocketMonitor>(
      *context.context_, context.poller_, *socket_,
      ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_DISCONNECTED, [this](std::uint16_t event, int) {
        if (event == ZMQ_EVENT_HANDSHAKE_SUCCEEDED) {
          link_ = link_ == Link::kDown ? Link::kUp : Link::kReplaced;
        } else if (link_ != Link::kDown) {
          link_ = Link::kBroken;
        }
        MarkReady();
      });
}

ZmqSocket::~ZmqSocket() { listener_.Release(); }  // ZeroMQ closes it.

void ZmqSocket::Rebind(io::Fd listener) try {
  watch_->MarkReady();  // These calls can swallow the edge that announced input.
  Uninterrupted([&] { socket_->unbind(socket_->get(zmq::sockopt::last_endpoint)); });
  listener_.Release();
  listener_ = std::move(listener);
  socket_->set(zmq::sockopt::use_fd, listener_.get());
  Uninterrupted([&] { socket_->bind(kGivenUnix); });
} catch (const zmq::error_t& error) {
  Exhaust(error);
}

ZmqSocket::State ZmqSocket::Poll() {
  const int events = Events(*socket_);
  const bool readable = (events & ZMQ_POLLIN) != 0;
  if (link_ == Link::kNotFollowed) return {readable, (events & ZMQ_POLLOUT) != 0};
  const State state{readable, link_ == Link::kUp};
  if (readable) return state;
  // All frames of the old connection have been read, and `state` reports its end.
  if (link_ == Link::kBroken) link_ = Link::kDown;
  if (link_ == Link::kReplaced) {
    link_ = Link::kUp;
    MarkReady();
  }
  return state;
}

ZmqSocket::Incoming ZmqSocket::Receive(pb::Frame& frame) {
  Incoming incoming;
  zmq::message_t head;
  if (is_router_) {
    ReceivePart(*socket_, head);
    incoming.route = head.to_string_view();
  }
  ReceivePart(*socket_, head);
  const bool parses = frame.ParseFromArray(head.data(), static_cast<int>(head.size()));
  int parts = 1;
  for (bool more = head.more(); more; ++parts) {
    // A batch's text is copied at once, so its holder can serve again.
    if (!second_part_) second_part_ = std::make_shared<zmq::message_t>();
    zmq::message_t& part = *second_part_;
    ReceivePart(*socket_, part);
    more = part.more();
    const bool is_kept = frame.has_batch() && part.size() <= 2 * protocol::Batch::kFullAtBytes;
    incoming.bytes = {is_kept ? nullptr : std::move(second_part_), part.data<std::byte>(),
                      part.size()};
  }
  if (!parses) {
    incoming.malformed = "a frame is not a valid protobuf";
  } else if (parts != (frame.has_batch() || frame.channel().has_bytes() ? 2 : 1)) {
    incoming.malformed = "a frame has the wrong number of parts";
  }
  return incoming;
}

bool ZmqSocket::Send(std::string_view route, const pb::Frame& frame,
                     const protocol::Region* bytes) {
  if (bytes == nullptr) return SendParts(route, frame, nullptr);
  zmq::message_t second = WithoutCopy(*bytes);
  return SendParts(route, frame, &second);
}

bool ZmqSocket::Send(std::string_view route, const pb::Frame& frame, const protocol::Batch& batch) {
  zmq::message_t text(batch.text_bytes());
  batch.WriteText(text.data());
  return SendParts(route, frame, &text);
}

bool ZmqSocket::SendParts(std::string_view route, const pb::Frame& frame, zmq::message_t* second) {
  // ZeroMQ would keep the frame for whoever answers next.
  if (link_ != Link::kNotFollowed && link_ != Link::kUp) return false;
  zmq::message_t head(frame.ByteSizeLong());
  frame.SerializeWithCachedSizesToArray(head.data<std::uint8_t>());
  bool sent = false;
  errno = 0;
  try {
    sent = (!is_router_ || SendPart(*socket_, zmq::message_t(route), true)) &&
           SendPart(*socket_, std::move(head), second != nullptr) &&
           (second == nullptr || SendPart(*socket_, std::move(*second), false));
  } catch (const zmq::error_t& error) {
    watch_->MarkReady();
    if (error.num() == EHOSTUNREACH) return false;
    throw;
  }
  // About once a millisecond, a send also reads the socket's commands, and so can swallow the edge
  // that announced input. It reads until EAGAIN, so errno shows when. To look after every send
  // would take two system calls.
  if (!sent || errno != 0) watch_->MarkReady();
  return sent;
}

}  // namespace tensorferry::transport
