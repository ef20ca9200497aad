#include "cli/settings.h"

#include <fmt/core.h>

#include <cstdlib>

#include "base/settings.h"

namespace tensorferry::cli {
namespace {

constexpr int kFirstMetricsPort = 9464;
constexpr int kMetricsPorts = 256;

// Stands for the default while settings are read, since one who asks for that very address must
// not be moved to another.
constexpr const char* kMetricsNotGiven = "default.invalid:1";

std::string MetricsAddress(int port) { return fmt::format("127.0.0.1:{}", port); }

void ApplyFileAndEnvironment(Invocation& invocation) {
  const char* variable = std::getenv("TENSORFERRY_CONFIG");
  if (invocation.Has(kConfigFlag)) {
    invocation.config.ApplyFile(invocation.Get(kConfigFlag));
  } else if (variable != nullptr && *variable != '\0') {
    invocation.config.ApplyFile(variable);
  }
  invocation.config.ApplyEnvironment();
}

}  // namespace

Config Defaults(Kind kind) {
  Config config;
  if (kind == Kind::kService) config.metrics_listen = MetricsAddress(kFirstMetricsPort);
  return config;
}

void ResolveSettings(Kind kind, Invocation& invocation) {
  Config& config = invocation.config;
  config.metrics_listen = kMetricsNotGiven;
  // A worker's flags already say everything.
  if (kind != Kind::kWorker) ApplyFileAndEnvironment(invocation);
  for (const base::Setting& setting : base::Settings()) {
    const std::string flag = base::FlagName(setting);
    if (invocation.Has(flag)) config.Set(setting.key, invocation.Get(flag));
  }
  if (config.metrics_listen == kMetricsNotGiven) {
    config.metrics_listen = Defaults(kind).metrics_listen;
    invocation.default_metrics = kind == Kind::kService;
  }
  config.Validate();
}

std::vector<std::string> ToFlags(const Config& config) {
  std::vector<std::string> flags;
  for (const base::Setting& setting : base::Settings()) {
    const std::string value = base::Show(setting, config);
    if (value != base::Show(setting, Config())) {
      flags.push_back(base::FlagName(setting) + "=" + value);
    }
  }
  return flags;
}

Endpoint StartService(const std::string& name, const Invocation& invocation) {
  Config config = invocation.config;
  for (int tried = 1;; ++tried) {
    try {
      return Endpoint(name, config);
    } catch (const ConfigError& error) {
      const bool port_busy = std::string(error.what()).find("metrics.listen") != std::string::npos;
      if (!invocation.default_metrics || !port_busy || tried == kMetricsPorts) throw;
      config.metrics_listen = MetricsAddress(kFirstMetricsPort + tried);
    }
  }
}

}  // namespace tensorferry::cli
