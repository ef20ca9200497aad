#include "pipeline/ports.h"

#include <fmt/core.h>

#include "tensorferry/error.h"

namespace tensorferry::pipeline {

void StartOnFreePort(Config config, const std::function<void(const Config&)>& start) {
  constexpr int kMetricsPorts = 256;
  if (config.metrics_listen != kAnyMetricsPort) return start(config);
  for (int tried = 0;;) {
    config.metrics_listen = fmt::format("127.0.0.1:{}", kFirstMetricsPort + tried);
    try {
      return start(config);
    } catch (const ConfigError& error) {
      const bool busy =
          std::string_view(error.what()).find("metrics.listen") != std::string_view::npos;
      if (!busy || ++tried == kMetricsPorts) throw;
    }
  }
}

}  // namespace tensorferry::pipeline
