#pragma once

#include <mutex>
#include <optional>
#include <string>

#include "base/fork.h"
#include "endpoint/engine.h"
#include "endpoint/turns.h"
#include "metrics/exporter.h"

namespace tensorferry::internal {

// All that an Endpoint and its Deliveries share.
class Core {
 public:
  Core(std::string name, const Config& config);

  // Throws Closed in a forked child.
  Engine& engine();
  bool inherited() const { return birthplace_.inherited(); }
  const Peer& self() const { return engine_.self(); }
  Turns& turns() { return turns_; }
  const std::string& metrics_address() const { return metrics_address_; }

  // Returns the failure that Endpoint::Close must throw.
  std::optional<Error> Close(const Patience& timeout);

 private:
  base::Birthplace birthplace_;
  Turns turns_;
  Engine engine_;
  std::string metrics_address_;
  std::mutex exporter_mutex_;
  std::optional<metrics::Exporter> exporter_;
};

}  // namespace tensorferry::internal
