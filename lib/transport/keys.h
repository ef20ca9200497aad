#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tensorferry/config.h"

namespace tensorferry::transport {

// A Curve25519 key. In a file it is a line of `secret` or `public`, a space and 64 hex digits.
using Key = std::array<std::uint8_t, 32>;

std::string ToHex(const Key& key);
std::optional<Key> KeyFromHex(std::string_view hex);

struct KeyPair {
  Key secret{};
  Key public_key{};

  static KeyPair Generate();
};

// What `curve.key` and `curve.allow` name.
struct Keys {
  KeyPair own;
  std::vector<Key> allowed;  // Our own public key first: whoever has its secret is one of us.

  // std::nullopt when CURVE is off. Throws ConfigError, naming the file and line.
  static std::optional<Keys> Load(const Config& config);

  bool Allows(const Key& key) const;
};

}  // namespace tensorferry::transport
