#pragma once

#include <zmq.hpp>

#include <cerrno>

// Calls on a ZeroMQ socket that never block, and that a signal does not fail.
namespace tensorferry::transport {

// A signal's handler on a caller's thread can interrupt even a call that does not block.
template <typename Call>
auto Uninterrupted(Call&& call) {
  while (true) {
    try {
      return call();
    } catch (const zmq::error_t& error) {
      if (error.num() != EINTR) throw;
    }
  }
}

inline bool SendPart(zmq::socket_t& socket, zmq::message_t&& part, bool more) {
  const auto flags =
      zmq::send_flags::dontwait | (more ? zmq::send_flags::sndmore : zmq::send_flags::none);
  return Uninterrupted([&] { return socket.send(part, flags); }).has_value();
}

inline void ReceivePart(zmq::socket_t& socket, zmq::message_t& part) {
  static_cast<void>(Uninterrupted([&] { return socket.recv(part, zmq::recv_flags::dontwait); }));
}

inline zmq::message_t ReceivePart(zmq::socket_t& socket) {
  zmq::message_t part;
  ReceivePart(socket, part);
  return part;
}

inline int Events(zmq::socket_t& socket) {
  return Uninterrupted([&] { return socket.get(zmq::sockopt::events); });
}

}  // namespace tensorferry::transport
