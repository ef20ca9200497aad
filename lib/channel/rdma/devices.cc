#include "channel/rdma/devices.h"

#include <fmt/format.h>
#include <sched.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <utility>

#include "base/text.h"
#include "channel/rdma/libfabric.h"
#include "config/words.h"
#include "device/device_segment.h"
#include "tensorferry/error.h"

namespace tensorferry::channel::rdma {
namespace {

constexpr std::uint32_t kApiVersion = FI_VERSION(1, 11);
// The defaults are for thousands of messages. Only reads are posted here, a few at a time.
constexpr std::size_t kQueueLength = 64;

Location LocationOf(const std::filesystem::path& sysfs_device) {
  std::error_code unknown;
  Location location{std::filesystem::canonical(sysfs_device, unknown)};
  if (int node = -1; std::ifstream(sysfs_device / "numa_node") >> node && node >= 0)
    location.numa_node = node;
  return location;
}

Location LocationOfUser(const Config& config) {
  try {
    const std::vector<device::Gpu> gpus =
        config.cuda_device ? device::ListGpus() : std::vector<device::Gpu>();
    if (config.cuda_device && *config.cuda_device < std::ssize(gpus))
      return LocationOf("/sys/bus/pci/devices/" +
                        config::Lowercase(gpus[*config.cuda_device].pci_address));
  } catch (const ConfigError&) {  // NOLINT(bugprone-empty-catch): registration warns of that.
  }
  unsigned node = 0;
  return {{}, ::getcpu(nullptr, &node) == 0 ? std::optional<int>(node) : std::nullopt};
}

std::ptrdiff_t SharedBridges(const std::filesystem::path& a, const std::filesystem::path& b) {
  const auto end = std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first;
  return std::count_if(a.begin(), end, [](const auto& part) {
    return part.native().find(':') != std::string::npos;
  });
}

}  // namespace

std::vector<DeviceInfo> ListDevices(const std::string& provider, const std::string& host) {
  const Libfabric& library = Libfabric::Get();
  const auto hints = OwnInfo(library.dupinfo(nullptr));
  hints->caps = FI_RMA | FI_READ | FI_REMOTE_READ;
  hints->ep_attr->type = FI_EP_RDM;
  hints->domain_attr->threading = FI_THREAD_SAFE;
  hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
  hints->tx_attr->size = hints->rx_attr->size = kQueueLength;
  if (!provider.empty()) hints->fabric_attr->prov_name = ::strdup(provider.c_str());
  fi_info* first = nullptr;
  if (library.getinfo(kApiVersion, host.empty() ? nullptr : host.c_str(), nullptr,
                      host.empty() ? 0 : FI_SOURCE, hints.get(), &first) != 0) {
    return {};
  }
  const auto all = OwnInfo(first);
  std::vector<DeviceInfo> devices;
  for (const fi_info* info = first; info != nullptr; info = info->next) {
    const std::string layers = info->fabric_attr->prov_name;  // Such as "verbs;ofi_rxm".
    std::string name = info->domain_attr->name;
    if (name.ends_with("-rdm")) name.resize(name.size() - 4);  // EFA's suffix.
    DeviceInfo device{layers.substr(0, layers.find(';')), name,
                      LocationOf("/sys/class/infiniband/" + name + "/device")};
    // The first address of each will do. ofi_rxd has the CPU copy through datagrams.
    const bool is_known = std::ranges::any_of(devices, [&](const DeviceInfo& known) {
      return known.provider == device.provider && known.name == name;
    });
    if (is_known || layers.ends_with("ofi_rxd") || name.ends_with("-xrc")) continue;
    device.info = OwnInfo(library.dupinfo(info));
    devices.push_back(std::move(device));
  }
  return devices;
}

std::vector<DeviceInfo> Nearest(std::vector<DeviceInfo> devices, const Location& user) {
  const auto nearness = [&](const DeviceInfo& device) {
    return std::pair(SharedBridges(device.location.pci_path, user.pci_path),
                     user.numa_node && device.location.numa_node == user.numa_node);
  };
  if (devices.empty()) return devices;
  const auto best = nearness(std::ranges::max(devices, {}, nearness));
  std::erase_if(devices, [&](const DeviceInfo& device) { return nearness(device) < best; });
  return devices;
}

std::vector<DeviceInfo> ChooseDevices(const Config& config, const std::string& host) {
  std::vector<DeviceInfo> devices;
  const bool is_auto = config.rdma_provider.empty();
  std::vector<std::string> providers = {config.rdma_provider};
  if (is_auto) providers = {"efa", "verbs"};
  // Before 1.18, today's `tcp` was named `net`. The older one crashes if a port closes in mid-read.
  if (config.rdma_provider == "tcp") providers = {"net", "tcp"};
  for (const std::string& provider : providers) {
    // The devices of `tcp` are all the network interfaces, and it checks no peer.
    const bool follows_listen = config.rdma_provider == "tcp" && config.rdma_devices.empty();
    if (devices.empty())
      devices = ListDevices(provider, !follows_listen ? "" : host.empty() ? "127.0.0.1" : host);
  }
  if (devices.empty()) {
    throw ConfigError(fmt::format("libfabric finds no device of the provider {} (rdma.provider)",
                                  is_auto ? "efa or verbs" : base::Quote(config.rdma_provider)));
  }
  std::vector<DeviceInfo> chosen;
  for (const std::string& name : config.rdma_devices) {
    const auto found = std::ranges::find(devices, name, &DeviceInfo::name);
    if (found == devices.end()) {
      std::string names;
      for (const DeviceInfo& device : devices) names += (names.empty() ? "" : ", ") + device.name;
      throw ConfigError(fmt::format("there is no device {} (rdma.devices). There are {}",
                                    base::Quote(name), names));
    }
    chosen.push_back(*found);
  }
  if (chosen.empty()) chosen = Nearest(std::move(devices), LocationOfUser(config));
  chosen.resize(std::min(chosen.size(), kMaxDevices));
  return chosen;
}

}  // namespace tensorferry::channel::rdma
