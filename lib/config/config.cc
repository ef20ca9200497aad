#include "tensorferry/config.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "config/settings.h"
#include "tensorferry/error.h"

namespace tensorferry {

void Config::Set(std::string_view key, std::string_view value) {
  const config::Setting* setting = config::FindSetting(key);
  if (setting == nullptr) {
    throw ConfigError(fmt::format("unknown setting {}. The nearest is {}", base::Quote(key),
                                  config::NearestSetting(key).key));
  }
  try {
    setting->read(value, *this);
  } catch (const ConfigError& error) {
    throw ConfigError(fmt::format("{}: {}", key, error.what()));
  }
}

void Config::Validate() const {
  // The fields may have been assigned directly. Reading each one back applies its range.
  Config scratch;
  for (const config::Setting& setting : config::Settings()) {
    scratch.Set(setting.key, config::Show(setting, *this));
  }
  if (on_full == OnFull::kSpill && spill_after > send_timeout) {
    throw ConfigError(
        fmt::format("spill.after ({}) exceeds send_timeout ({}), so a send would give up before "
                    "it spilled. Shorten spill.after, or set on_full to wait",
                    base::FormatDuration(spill_after), base::FormatDuration(send_timeout)));
  }
  if (cuda_arena == 0 && std::ranges::count(paths, Path::kGpu) > 0)
    throw ConfigError("paths names gpu, and cuda.arena is 0. A size there is what turns it on");
  if (cuda_arena != 0 && cuda_arena < 2 * kMiB)
    throw ConfigError("cuda.arena is 0, or at least 2MiB, which is a page of GPU memory");
  if (cuda_arena == 0 && std::ranges::count(channels, "gpu") > 0)
    throw ConfigError("channels names gpu, and cuda.arena is 0. A size there is what turns it on");
  if (!Allows(Path::kRdma) && std::ranges::count(channels, "rdma") > 0)
    throw ConfigError("channels names rdma, and paths does not. Naming it there turns it on");
  if (!advertise.empty() && listen.empty()) {
    throw ConfigError("advertise is set without listen, so nobody would answer there. Set listen");
  }
  if (!tcp_listen.empty() && listen.empty())
    throw ConfigError("tcp.listen is set without listen, so no peer could use it. Set listen");
  if (!curve_allow.empty() && curve_key.empty()) {
    throw ConfigError(
        "curve.allow is set without curve.key, so no peer would be checked. Set curve.key");
  }
}

bool Config::Allows(Path path) const {
  if (path == Path::kGpu) return cuda_arena > 0;
  return std::find(paths.begin(), paths.end(), path) != paths.end();
}

}  // namespace tensorferry
