#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tensorferry/config.h"

struct fi_info;  // NOLINT(readability-identifier-naming): libfabric's.

namespace tensorferry::channel::rdma {

inline constexpr std::size_t kMaxDevices = 8;

// Where something sits in the machine. Each is unset if that is not known.
struct Location {
  std::filesystem::path pci_path;  // In sysfs, where it passes through every bridge above.
  std::optional<int> numa_node;
};

// A network card, as one of libfabric's providers offers it.
struct DeviceInfo {
  std::string provider;
  std::string name;
  Location location;
  std::shared_ptr<fi_info> info;
};

// All that can read remote memory, with that provider, or with any if it is empty. `host`, unless
// empty, is an address that they must have. Throws ConfigError without libfabric.
std::vector<DeviceInfo> ListDevices(const std::string& provider, const std::string& host = {});

// Those that share the most bridges with `user`, or else its NUMA node, or else all.
std::vector<DeviceInfo> Nearest(std::vector<DeviceInfo> devices, const Location& user);

// The devices for an endpoint that peers reach at `host`, which is empty if it does not listen.
// Throws ConfigError with the cause if there are none.
std::vector<DeviceInfo> ChooseDevices(const Config& config, const std::string& host);

}  // namespace tensorferry::channel::rdma
