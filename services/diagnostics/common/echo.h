#pragma once

#include <sys/types.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "diagnostics/common/scratch_dir.h"
#include "up/supervisor.h"

// An echo pipeline and its clients, for the demo and the benchmark.
namespace tensorferry::diagnostics {

// A gateway and three `echo` stages, as the pipeline "echo".
class EchoPipeline {
 public:
  // `limits` is the file's `gateway:` mapping.
  explicit EchoPipeline(const Config& config, const std::string& limits = "{}",
                        const std::string& metrics_listen = "none");

  ~EchoPipeline() { supervisor_->Stop(); }
  EchoPipeline(const EchoPipeline&) = delete;
  EchoPipeline& operator=(const EchoPipeline&) = delete;

  up::Supervisor& supervisor() { return *supervisor_; }

 private:
  ScratchDir directory_;
  std::optional<up::Supervisor> supervisor_;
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

}  // namespace tensorferry::diagnostics
