#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace tensorferry::metrics {

// Where a server listens.
struct ListenAddress {
  std::string host;  // Numeric. An IPv6 address is in brackets.
  std::uint16_t port = 0;

  // Reads HOST:PORT and resolves the host. Throws ConfigError.
  static ListenAddress Resolve(std::string_view text);

  std::string ToString() const { return host + ":" + std::to_string(port); }

  friend bool operator==(const ListenAddress&, const ListenAddress&) = default;
};

}  // namespace tensorferry::metrics
