#pragma once

#include <sys/types.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "cli/system.h"
#include "up/fleet.h"

// For the demo and the benchmark.
namespace tensorferry::gateway {

// A gateway and three `echo` stages, as the pipeline "echo".
class EchoFleet {
 public:
  // `limits` is the file's `gateway:` mapping.
  explicit EchoFleet(const Config& config, const std::string& limits = "{}",
                     const std::string& metrics_listen = "none");

  ~EchoFleet() { fleet_->Stop(); }
  EchoFleet(const EchoFleet&) = delete;
  EchoFleet& operator=(const EchoFleet&) = delete;

  up::Fleet& fleet() { return *fleet_; }

 private:
  cli::ScratchDir directory_;
  std::optional<up::Fleet> fleet_;
};

// An ordinary gRPC client on a connection of its own, that sends one tensor and expects it back.
class EchoClient {
 public:
  enum class Method : std::uint8_t { kUnary, kOpenStream, kChunks };

  explicit EchoClient(const std::string& address);
  ~EchoClient();
  EchoClient(const EchoClient&) = delete;
  EchoClient& operator=(const EchoClient&) = delete;

  // The time of the call. Throws Exhausted if it is refused, and Corrupt unless the bytes are the
  // same.
  Duration Echo(Method method, std::string_view bytes) const;

 private:
  struct Stubs;
  std::unique_ptr<Stubs> stubs_;
};

// The least that a gRPC server can do to answer that client, with generated code and no copy of its
// own. It serves on loopback while it lives.
class BareEcho {
 public:
  BareEcho();
  ~BareEcho();
  BareEcho(const BareEcho&) = delete;
  BareEcho& operator=(const BareEcho&) = delete;

  int port() const { return port_; }

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
  int port_ = 0;
};

}  // namespace tensorferry::gateway
