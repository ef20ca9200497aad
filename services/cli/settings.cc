#include "cli/settings.h"

#include <fmt/core.h>

#include <cstdlib>

#include "config/settings.h"
#include "pipeline/ports.h"

namespace tensorferry::cli {
namespace {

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
  if (kind == Kind::kService)
    config.metrics_listen = fmt::format("127.0.0.1:{}", pipeline::kFirstMetricsPort);
  return config;
}

void ResolveSettings(const Command& command, Invocation& invocation) {
  Config& config = invocation.config;
  if (command.kind == Kind::kService) config.metrics_listen = pipeline::kAnyMetricsPort;
  if (command.underlay != nullptr) command.underlay(invocation);
  // A worker's flags already say everything.
  if (command.kind != Kind::kSubprocess) ApplyFileAndEnvironment(invocation);
  for (const config::Setting& setting : config::Settings()) {
    const std::string flag = config::FlagName(setting);
    if (invocation.Has(flag)) config.Set(setting.key, invocation.Get(flag));
  }
  config.Validate();
}

std::vector<std::string> ToFlags(const Config& config) {
  std::vector<std::string> flags;
  for (const config::Setting& setting : config::Settings()) {
    const std::string value = config::Show(setting, config);
    if (value != config::Show(setting, Config())) {
      flags.push_back(config::FlagName(setting) + "=" + value);
    }
  }
  return flags;
}

Endpoint StartService(const std::string& name, const Invocation& invocation) {
  std::optional<Endpoint> endpoint;
  pipeline::StartOnFreePort(invocation.config,
                            [&](const Config& config) { endpoint.emplace(name, config); });
  return std::move(endpoint.value());
}

}  // namespace tensorferry::cli
