#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>

#include "channel/registry.h"
#include "channel/tcp/link.h"
#include "transport/sockets.h"

namespace tensorferry::channel::tcp {

inline constexpr std::string_view kName = "tcp";

// Makes the connections of links: it dials, and it listens at `tcp.listen`. Between two peers, the
// one that dialled ZeroMQ's connection dials these too, since that direction is known to work.
class Connector {
 public:
  // How to connect with one peer.
  struct Way {
    std::optional<transport::Address> dial;  // Unset: it dials us.
    std::size_t streams = 1;
  };

  // `find` gives the link that has this greeting, or null. Throws ConfigError.
  Connector(const Resources& resources, std::function<Link*(const Secrets::Token&)> find);

  std::string Advertise() const;
  // Unset if the two do not talk over TCP. `advertisement` is the peer's.
  std::optional<Way> WayTo(PeerId peer, const std::string& advertisement) const;
  bool tls() const { return tls_; }
  std::size_t streams() const { return streams_; }  // The most that a link may have.

  // Closes the link, with the cause, unless this process has the descriptors for it.
  static void CheckRoomFor(Link& link);
  // Starts every connection that the link lacks.
  static void Dial(const transport::Address& address, Link& link);
  // Call it on every tick.
  void RetryAccept();

 private:
  void Accept();

  Host& host_;
  const std::function<transport::TcpContact(PeerId)> contact_with_;
  const std::function<Link*(const Secrets::Token&)> find_;
  const bool tls_;
  const std::size_t streams_;
  transport::TcpListener listener_;
  std::optional<io::Poller::Watch> watch_;
  bool lacked_descriptors_ = false;
};

}  // namespace tensorferry::channel::tcp
