#include "inspect/hardware_checks.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "base/text.h"
#include "channel/rdma/devices.h"
#include "device/device_segment.h"
#include "inspect/node_reports.h"
#include "memory/limits/sizing.h"
#include "tensorferry/error.h"
#include "transport/address.h"

namespace tensorferry::inspect {
namespace {

namespace rdma = channel::rdma;

// Why live endpoints on this node have not used a channel, by the prefix of its reasons.
std::string FallbacksSeen(const Config& config, const std::string& prefix) {
  constexpr std::string_view kMetric = "path_fallbacks_total.";
  std::vector<std::string> seen;
  for (const auto& [id, report] : NodeReports::Take(config).reports) {
    for (const auto& figure : report.figures()) {
      if (!figure.name().starts_with(std::string(kMetric) + prefix)) continue;
      seen.push_back(fmt::format("{} counts {:.0f} of {}", base::Quote(report.name()),
                                 figure.value(),
                                 base::Quote(figure.name().substr(kMetric.size()))));
    }
  }
  std::ranges::sort(seen);
  return fmt::to_string(fmt::join(seen, ", "));
}

Finding UnlessFallbacks(const Config& config, const std::string& prefix,
                        const std::string& detail) {
  const std::string seen = FallbacksSeen(config, prefix);
  if (seen.empty()) return {.detail = detail};
  return Warning(detail + ". But " + seen,
                 "docs/metrics.md explains each reason of path_fallbacks_total");
}

bool LeavesOut(const Config& config, const std::string& channel) {
  return !config.channels.empty() && std::ranges::count(config.channels, channel) == 0;
}

std::string DescribeRdmaDevices() {
  std::map<std::string, std::vector<std::string>> by_provider;
  for (const rdma::DeviceInfo& device : rdma::ListDevices(""))
    by_provider[device.provider].push_back(device.name);
  std::vector<std::string> parts;
  parts.reserve(by_provider.size());
  for (const auto& [provider, names] : by_provider)
    parts.push_back(fmt::format("{} ({})", provider, fmt::join(names, ", ")));
  return parts.empty() ? "libfabric has no provider"
                       : fmt::format("libfabric has {}", fmt::join(parts, ", "));
}

std::string ListenHost(const Config& config) try {
  const std::string& address = config.advertise.empty() ? config.listen : config.advertise;
  return address.empty() ? "" : transport::Address::ParseTcp(address).host;
} catch (const InvalidArgument&) {
  return "";  // The trial start reports that.
}

}  // namespace

Finding CheckGpu(const Config& config) {
  const std::string fix =
      "for GPU tensors, install NVIDIA's driver; with Docker, --gpus all; in Kubernetes, request "
      "nvidia.com/gpu. Host tensors need none";
  try {
    const auto count = std::ssize(device::ListGpus());
    const std::string detail =
        fmt::format("the CUDA driver shows {} GPU{}", count, count == 1 ? "" : "s");
    if (config.cuda_device >= count)
      return Warning(fmt::format("{}, and cuda.device is {}", detail, *config.cuda_device),
                     "count cuda.device from 0, among CUDA_VISIBLE_DEVICES");
    return count == 0 ? Warning(detail, fix) : Finding{.detail = detail};
  } catch (const ConfigError& error) {
    return Warning(error.what(), fix);
  }
}

Finding CheckGpuChannel(const Config& config) {
  std::vector<device::Gpu> gpus;
  try {
    gpus = device::ListGpus();
  } catch (const ConfigError&) {  // NOLINT(bugprone-empty-catch): CheckGpu reports that.
  }
  std::string detail = config.cuda_arena == 0 ? "off, since cuda.arena is 0"
                                              : "on, with " + base::FormatBytes(config.cuda_arena) +
                                                    " on each GPU that sends";
  bool is_whole = !gpus.empty();
  for (std::size_t reader = 0; reader < gpus.size(); ++reader) {
    std::vector<std::size_t> readable;
    for (std::size_t source = 0; source < gpus.size(); ++source) {
      if (gpus[reader].reads[source] && gpus[source].shares_memory) readable.push_back(source);
    }
    is_whole = is_whole && readable.size() == gpus.size();
    detail += fmt::format("; GPU {} reads {}", reader,
                          readable.empty() ? "none" : fmt::to_string(fmt::join(readable, ", ")));
  }
  if (config.cuda_arena > 0 && gpus.empty())
    return Warning("cuda.arena is set, and there is no GPU", "leave it at 0 here");
  if (config.cuda_arena > 0 && LeavesOut(config, "gpu"))
    return Warning("cuda.arena is set, and `channels` leaves out gpu", "add it there");
  if (config.cuda_arena > 0 && config.checksum)
    return Warning(detail + ". It is not used, since checksums are computed on the host",
                   "turn off checksum or cuda.arena");
  if (config.cuda_arena > 0 && !is_whole)
    return Warning(
        detail + ". Between the others, the host arena serves",
        "set cuda.device in each receiver to its own GPU, and see `nvidia-smi topo -p2p r`");
  return UnlessFallbacks(config, "gpu_", detail);
}

Finding CheckRdma(const Config& config) {
  const bool is_on = config.Allows(Path::kRdma);
  if (is_on && LeavesOut(config, "rdma"))
    return Warning("`paths` names rdma, and `channels` leaves it out", "add it there");
  std::string detail = is_on ? "" : "off, since `paths` does not name rdma; ";
  try {
    detail += DescribeRdmaDevices();
    if (!is_on) return UnlessFallbacks(config, "rdma_", detail);
    const std::vector<rdma::DeviceInfo> chosen = rdma::ChooseDevices(config, ListenHost(config));
    detail += "; it would use " + chosen.front().provider;
    for (const rdma::DeviceInfo& device : chosen) detail += " " + device.name;
    if (config.pin_max == 0)
      return Warning(detail + ", but no segment is registered", "raise pin.max from 0");
    // Each device's registration counts again, and so does the segment's own lock.
    const std::uint64_t needed =
        (chosen.size() + 1) *
        std::min(config.arena_max.value_or(memory::kLargestAutoArena), memory::PinBudget(config));
    if (config.rdma_provider != "tcp" && LockLimit() < needed) {
      return Warning(fmt::format("{}, but {} may be locked, and a full arena needs {}", detail,
                                 base::FormatBytes(LockLimit()), base::FormatBytes(needed)),
                     kHowToRaiseLockLimit);
    }
    return UnlessFallbacks(config, "rdma_", detail + "; the lock limit is enough");
  } catch (const ConfigError& error) {
    detail += (detail.empty() || detail.ends_with(' ') ? "" : "; ") + std::string(error.what());
    if (!is_on) return {.detail = detail};
    return Warning(detail + ". TCP serves instead",
                   "check rdma.provider and rdma.devices, install libfabric and the card's "
                   "user-space driver, and give a container the "
                   "devices in /dev/infiniband");
  }
}

}  // namespace tensorferry::inspect
