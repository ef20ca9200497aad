#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "io/fd.h"

namespace tensorferry::metrics {

// Where a server listens.
struct ListenAddress {
  std::string host;  // Numeric.
  std::uint16_t port = 0;

  // Reads HOST:PORT and resolves the host. Throws ConfigError.
  static ListenAddress Resolve(std::string_view text);

  // HOST:PORT, with an IPv6 host in brackets.
  std::string ToString() const;

  friend bool operator==(const ListenAddress&, const ListenAddress&) = default;
};

// A listening TCP socket, which a forked child closes.
struct Listener {
  // Throws ConfigError.
  static Listener Bind(const ListenAddress& wanted);

  io::Fd socket;
  ListenAddress address;  // With the port that was bound.
};

}  // namespace tensorferry::metrics
