#pragma once

#include <mutex>
#include <optional>
#include <string>

#include "base/fork.h"
#include "endpoint/engine.h"
#include "metrics/exporter.h"

namespace tensorferry::internal {

// All that an Endpoint and its Deliveries share.
class Core {
 public:
  Core(std::string name, const Config& config);

  // Throws Closed in a forked child.
  Engine& engine();
  bool inherited() const { return fork_stamp_.inherited(); }
  const Peer& self() const { return engine_.self(); }
  const std::string& metrics_address() const { return metrics_address_; }

  // Runs `call` on the engine, and counts what it throws in errors_total.
  template <typename Call>
  auto Counted(const Call& call) {
    Engine& running = engine();
    try {
      return call(running);
    } catch (const Error& error) {
      running.counters().Count(error);
      throw;
    }
  }

  // Returns the failure that Endpoint::Close must throw.
  std::optional<Error> Close(std::optional<Duration> timeout);

 private:
  base::ForkStamp fork_stamp_;
  Engine engine_;
  std::string metrics_address_;
  std::mutex exporter_mutex_;
  std::optional<metrics::Exporter> exporter_;
};

}  // namespace tensorferry::internal
