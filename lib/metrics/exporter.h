#pragma once

#include <functional>
#include <memory>
#include <string>

#include "metrics/snapshot.h"

namespace tensorferry::metrics {

// Called on the server's threads.
struct Probes {
  std::function<Snapshot()> snapshot;
  std::function<bool()> healthy;
  std::function<bool()> ready;
  std::function<std::string()> more;  // Further metrics, as text.
};

// Serves one endpoint at /metrics, /healthz and /readyz for as long as it lives. Exporters of one
// process that give the same address share a server.
class Exporter {
 public:
  // `listen` is HOST:PORT, where port 0 picks one. Throws ConfigError if it cannot be bound.
  Exporter(const std::string& listen, Probes probes);
  // No probe is running, or will run, once this returns.
  ~Exporter();
  Exporter(const Exporter&) = delete;
  Exporter& operator=(const Exporter&) = delete;

  // HOST:PORT, as bound.
  const std::string& address() const;

 private:
  class Attachment;
  std::shared_ptr<Attachment> attachment_;
};

}  // namespace tensorferry::metrics
