#include <fmt/core.h>
#include <unistd.h>

#include <cstdlib>
#include <set>
#include <utility>

#include "base/fork.h"
#include "base/log.h"
#include "base/mutex.h"
#include "base/text.h"
#include "config/settings.h"
#include "config/words.h"
#include "tensorferry/config.h"
#include "tensorferry/error.h"

namespace tensorferry {
namespace {

constexpr const char* kFileVariable = "TENSORFERRY_CONFIG";

const config::Setting* SettingOf(std::string_view variable) {
  for (const config::Setting& setting : config::Settings()) {
    if (config::VariableName(setting) == variable) return &setting;
  }
  return nullptr;
}

// Kubernetes gives each pod such variables for every Service whose name starts with "tensorferry".
bool DescribesService(std::string_view name, std::string_view value) {
  const auto has = [](std::string_view text, std::string_view part) {
    return text.find(part) != std::string_view::npos;
  };
  return has(name, "_SERVICE_HOST") || has(name, "_SERVICE_PORT") || has(name, "_PORT_") ||
         name == "TENSORFERRY_PORT" || (name.ends_with("_PORT") && has(value, "://"));
}

// Only a warning, because the variable may be meant for another release.
void WarnOnce(std::string_view name) {
  struct Warned {
    base::Mutex mutex;
    std::set<std::string> names TF_GUARDED_BY(mutex);
  };
  auto& warned = base::PerProcess<Warned>();
  const base::MutexLock lock(warned.mutex);
  if (!warned.names.emplace(name).second) return;
  base::Log(
      LogLevel::kWarning, "ignoring the unknown variable {}. The nearest is {}", base::Quote(name),
      config::VariableName(config::NearestSetting(name.substr(config::kVariablePrefix.size()))));
}

}  // namespace

Config Config::FromEnvironment() {
  Config config;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): the library never changes the environment.
  if (const char* file = std::getenv(kFileVariable); file != nullptr && *file != '\0') {
    try {
      config.ApplyFile(file);
    } catch (const ConfigError& error) {
      throw ConfigError(fmt::format("{}: {}", kFileVariable, error.what()));
    }
  }
  config.ApplyEnvironment();
  return config;
}

void Config::ApplyEnvironment() {
  Config changed = *this;
  for (char* const* entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::size_t equals = text.find('=');
    if (!text.starts_with(config::kVariablePrefix) || equals == std::string_view::npos) continue;
    const std::string_view name = text.substr(0, equals);
    const std::string_view value = config::Trim(text.substr(equals + 1));
    // Compose files and Helm charts pass an empty value for "not given".
    if (value.empty() || name == kFileVariable || name == config::kPythonVariable) continue;
    if (const config::Setting* setting = SettingOf(name)) {
      try {
        setting->read(value, changed);
      } catch (const ConfigError& error) {
        throw ConfigError(fmt::format("{} ({}): {}", name, setting->key, error.what()));
      }
    } else if (!DescribesService(name, value)) {
      WarnOnce(name);
    }
  }
  *this = std::move(changed);
}

}  // namespace tensorferry
