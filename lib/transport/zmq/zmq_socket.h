#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "io/fd.h"
#include "io/poller.h"
#include "protocol/batch.h"
#include "protocol/messages.h"
#include "protocol/wire_fwd.h"
#include "transport/keys.h"
#include "transport/zmq/fork_closer.h"

namespace zmq {
class context_t;  // NOLINT(readability-identifier-naming)
class message_t;  // NOLINT(readability-identifier-naming)
class socket_t;   // NOLINT(readability-identifier-naming)
}  // namespace zmq

// All that we ask of ZeroMQ. A failure to make a socket is Exhausted.
namespace tensorferry::transport {

class SocketMonitor;

// One endpoint's ZeroMQ threads, and the check of CURVE clients against the allow-list. Destroy it
// after its sockets.
class ZmqContext {
 public:
  ZmqContext(io::Poller& poller, const std::optional<Keys>& keys, Duration peer_timeout,
             std::function<void(std::string_view why)> on_refused);
  ~ZmqContext();

  io::Poller& poller() const { return poller_; }
  const std::optional<Keys>& keys() const { return keys_; }

 private:
  friend class ZmqSocket;
  void Authenticate();

  io::Poller& poller_;
  const std::optional<Keys> keys_;
  const Duration peer_timeout_;
  std::function<void(std::string_view)> on_refused_;
  std::unique_ptr<zmq::context_t> context_;
  std::unique_ptr<zmq::socket_t> zap_;
  std::optional<io::Poller::Watch> zap_watch_;
};

// A ROUTER or a DEALER that carries Frames, and never blocks.
class ZmqSocket {
 public:
  struct State {
    bool readable = false;
    bool connected = false;  // Of a DEALER.
  };

  struct Incoming {
    std::string route;       // Of a ROUTER: which connection.
    protocol::Region bytes;  // The second part.
    const char* malformed = nullptr;
  };

  // A ROUTER on a socket that is already listening.
  ZmqSocket(ZmqContext& context, io::Fd listener, bool tcp, std::function<void()> on_ready);
  // A DEALER. `server_key` is for CURVE. It reconnects by itself only over TCP. With
  // `keeps_unread`, frames that have arrived can still be read after their connection has ended.
  // A frame sent just as it ends may then leave on the next one, ahead of any that is sent later.
  ZmqSocket(ZmqContext& context, const std::string& endpoint, const std::optional<Key>& server_key,
            bool keeps_unread, std::function<void()> on_ready);
  ~ZmqSocket();

  // Moves a local ROUTER to another listening socket. Its connections end, and peers dial again.
  void Rebind(io::Fd listener);

  // `on_ready` must call this until nothing is readable, or else call MarkReady.
  State Poll();
  void MarkReady() { watch_->MarkReady(); }

  // Call it when readable. A batch's text lasts only until the next call.
  Incoming Receive(pb::Frame& frame);
  // False if the connection has gone. True says nothing of arrival.
  bool Send(std::string_view route, const pb::Frame& frame,
            const protocol::Region* bytes = nullptr);
  // The same, with the batch's text as the second part.
  bool Send(std::string_view route, const pb::Frame& frame, const protocol::Batch& batch);

 private:
  bool SendParts(std::string_view route, const pb::Frame& frame, zmq::message_t* second);
  void Open(ZmqContext& context, bool tcp, const std::function<void()>& attach,
            std::function<void()> on_ready);
  void ReportFailedHandshakes(ZmqContext& context);
  void FollowConnection(ZmqContext& context);

  // The connection of a DEALER that keeps unread frames.
  enum class Link : std::uint8_t {
    kNotFollowed,
    kDown,
    kUp,
    kBroken,    // Poll has yet to say so.
    kReplaced,  // The same, and there is a new one already.
  };

  const bool is_router_;
  Link link_ = Link::kNotFollowed;
  io::Fd listener_;
  std::optional<ForkCloser> fork_closer_;
  std::unique_ptr<zmq::socket_t> socket_;
  std::optional<io::Poller::Watch> watch_;
  std::shared_ptr<zmq::message_t> second_part_;
  std::unique_ptr<SocketMonitor> monitor_;
};

}  // namespace tensorferry::transport
