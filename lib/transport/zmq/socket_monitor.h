#pragma once

#include <zmq.hpp>

#include <cstdint>
#include <functional>
#include <optional>
#include <set>

#include "io/poller.h"

namespace tensorferry::transport {

// Reports ZeroMQ's events about one socket's connections. It takes two descriptors. Make it before
// the socket binds or connects, and destroy it before the socket. Throws zmq::error_t.
class SocketMonitor {
 public:
  using OnEvent = std::function<void(std::uint16_t event, int fd)>;

  // `events` is a mask of ZMQ_EVENT_*.
  SocketMonitor(zmq::context_t& context, io::Poller& poller, zmq::socket_t& watched, int events,
                OnEvent on_event);
  ~SocketMonitor();

 private:
  void Read();

  zmq::socket_t& watched_;
  zmq::socket_t reader_;
  const OnEvent on_event_;
  std::optional<io::Poller::Watch> watch_;
};

// Finds the clients that ZeroMQ turns away by itself, before the allow-list is asked. They are
// the connections that end with no other outcome. ZeroMQ has an event for them, but raising that
// one clobbers errno, which leaves a connection open and stuck after a packet fails to decrypt.
class FailedHandshakes {
 public:
  static constexpr int kEvents = ZMQ_EVENT_ACCEPTED | ZMQ_EVENT_DISCONNECTED |
                                 ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_HANDSHAKE_FAILED_AUTH |
                                 ZMQ_EVENT_HANDSHAKE_FAILED_NO_DETAIL;

  // Give it each of those events. True if this one is the end of such a client.
  bool Note(std::uint16_t event, int fd);

 private:
  std::set<int> unsure_;  // Connections, of which `outcomes_` are accounted for.
  std::size_t outcomes_ = 0;
};

}  // namespace tensorferry::transport
