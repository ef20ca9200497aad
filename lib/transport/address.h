#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace tensorferry::transport {

// Where an endpoint is: local://GROUP/NAME on this node, or tcp://HOST:PORT[?key=HEX].
struct Address {
  std::string group;
  std::string name;

  std::string host;  // Empty for a local address. An IPv6 one has no brackets.
  std::optional<std::uint16_t> port;
  std::string key;  // The CURVE public key to expect there, in hex.

  // A bare name is in `own_group`. Throws InvalidArgument.
  static Address Parse(std::string_view text, std::string_view own_group);
  // As a setting holds it: the port may be 0 or missing. Throws InvalidArgument.
  static Address ParseTcp(std::string_view text);

  bool is_local() const { return host.empty(); }
  // Parse reads this back.
  std::string ToString() const;
};

// Throws InvalidArgument unless an endpoint may have this name.
void CheckEndpointName(std::string_view name);

// The stems of an endpoint's files in run_dir. A name is hashed, so it is never part of a path.
std::string NameStem(std::string_view group, std::string_view name);
std::string InstanceStem(std::uint64_t instance);
inline std::string ZmqSocketFile(const std::string& name_stem) { return name_stem + ".zmq"; }
inline std::string GateFile(const std::string& name_stem) { return name_stem + ".gate"; }
inline constexpr std::string_view kReportSuffix = ".report";

}  // namespace tensorferry::transport
