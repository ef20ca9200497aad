// Sizes, durations and settings files.

#include "config/settings.h"

#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

#include <utility>

#include "base/check.h"
#include "base/text.h"
#include "config/units.h"
#include "fuzz/targets/target.h"
#include "io/fd.h"
#include "tensorferry/error.h"

namespace tensorferry::fuzz {
namespace {

std::vector<std::string> UnitSeeds() {
  return {"256MiB", "256Mi", "1.5 GB", "1g", "4096", "30s", "250ms", "1.5 h", "10us"};
}

bool RunUnits(std::string_view input) {
  std::uint64_t size = 0;
  Duration duration{0};
  const bool is_size = Accepts<ConfigError>([&] { size = config::ParseSize(input); });
  const bool is_duration = Accepts<ConfigError>([&] { duration = config::ParseDuration(input); });
  TF_CHECK(config::ParseSize(config::ExactSize(size)) == size);
  TF_CHECK(config::ParseDuration(config::ExactDuration(duration)) == duration);
  TF_CHECK(!base::FormatBytes(size).empty() && !base::FormatDuration(duration).empty());
  return is_size || is_duration;
}

std::vector<std::string> SettingsSeeds() {
  std::vector<std::string> seeds = {
      "\xef\xbb\xbf# Comment\r\narena:\r\n  max: 1.5 GB\r\n  overcommit: yes\r\n",
      "---\npaths:\n  - shm\n  - inline\nttl: &t 5s\nsend_timeout: *t\n",
      "{listen: 'tcp://[::1]:0', metrics: {listen: \"127.0.0.1:9464\"}, cuda: {device: 0}}"};
  for (const config::Setting& setting : config::Settings()) {
    seeds.push_back(fmt::format("{}: '{}'\n", setting.key, config::Show(setting, Config())));
  }
  return seeds;
}

bool RunSettings(std::string_view input) {
  const auto file = io::Fd::Open([] { return ::memfd_create("settings", MFD_CLOEXEC); });
  TF_CHECK(std::cmp_equal(::write(file.get(), input.data(), input.size()), input.size()));
  Config config;
  const std::string path = fmt::format("/proc/self/fd/{}", file.get());
  if (!Accepts<ConfigError>([&] { config.ApplyFile(path); })) return false;
  Accepts<ConfigError>([&] { config.Validate(); });
  Config again;
  for (const config::Setting& setting : config::Settings()) {
    const std::string shown = config::Show(setting, config);
    again.Set(setting.key, shown);
    TF_CHECK(config::Show(setting, again) == shown);
  }
  return true;
}

}  // namespace

Target Units() { return {"units", UnitSeeds, RunUnits}; }
Target Settings() { return {"settings", SettingsSeeds, RunSettings}; }

}  // namespace tensorferry::fuzz
