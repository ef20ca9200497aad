#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tensorferry/export.h"
#include "tensorferry/log.h"

namespace tensorferry {

using Duration = std::chrono::nanoseconds;

inline constexpr std::uint64_t kKiB = 1024;
inline constexpr std::uint64_t kMiB = 1024 * kKiB;
inline constexpr std::uint64_t kGiB = 1024 * kMiB;

// `pin.max: auto`.
inline constexpr std::uint64_t kPinAll = UINT64_MAX;

// How a receiver reaches a message's bytes.
enum class Path : std::uint8_t {
  kShm,     // In place, in the sender's shared-memory arena.
  kFile,    // In place, in the sender's spill arena.
  kInline,  // Copied over the connection.
  kRdma,    // Copied from the sender's arena by the network card.
  kGpu,     // In place, in the sender's device arena.
};

inline constexpr std::array kAllPaths = {Path::kShm, Path::kFile, Path::kInline, Path::kRdma,
                                         Path::kGpu};
inline constexpr std::array<std::string_view, 5> kPathNames = {"shm", "file", "inline", "rdma",
                                                               "gpu"};

TENSORFERRY_API std::string_view ToString(Path path);

// What a send does when the arena is full.
enum class OnFull : std::uint8_t { kSpill, kWait };

// What carries descriptors and releases between peers on one node.
enum class Lane : std::uint8_t { kZeromq, kRing };

// An endpoint's settings. The field `arena_max` is the key `arena.max`, and so on;
// docs/settings.md describes each. Every method throws ConfigError, naming the key.
struct TENSORFERRY_API Config {
  std::string shm_dir = "/dev/shm";
  std::string spill_dir = "/var/tmp";
  std::string run_dir = {};  // Empty: <shm_dir>/tensorferry-<uid>.
  std::string group = "default";

  std::optional<std::uint64_t> arena_max = {};  // Unset: auto.
  std::uint64_t arena_segment = 256 * kMiB;
  bool arena_overcommit = false;
  Duration arena_idle = std::chrono::seconds(30);  // How long an empty segment is kept.

  std::uint64_t spill_max = 32 * kGiB;
  Duration spill_after{0};
  std::uint64_t heap_max = 256 * kMiB;
  OnFull on_full = OnFull::kSpill;

  std::uint64_t pin_max = kPinAll;
  std::optional<int> cuda_device = {};

  std::vector<Path> paths = {Path::kShm, Path::kFile, Path::kInline};
  std::uint64_t inbox_max = 4 * kGiB;
  Duration ttl = std::chrono::seconds(300);
  Duration send_timeout = std::chrono::seconds(30);
  Duration peer_timeout = std::chrono::seconds(10);
  bool checksum = false;

  std::string listen = {};     // tcp://HOST:PORT. Empty: this node only.
  std::string advertise = {};  // tcp://HOST[:PORT]. Empty: from `listen`.
  bool insecure = false;
  std::string curve_key = {};    // The file with this endpoint's secret key.
  std::string curve_allow = {};  // The file that lists the public keys of its peers.

  std::string metrics_listen = {};  // HOST:PORT. Empty: off.

  // When set, starting an endpoint applies these to the library's logger.
  std::optional<LogLevel> log_level = {};
  std::optional<LogFormat> log_format = {};

  Lane lane = Lane::kZeromq;
  Duration spin{0};
  int copy_threads = 2;
  std::vector<std::string> channels = {};  // Empty: all.
  std::string tcp_listen = {};             // tcp://HOST:PORT. Empty: a free port beside `listen`.
  std::optional<int> tcp_streams = {};     // Unset: by the number of cores.
  std::uint64_t cuda_arena = 0;
  std::string rdma_provider = {};              // Empty: auto.
  std::vector<std::string> rdma_devices = {};  // Empty: the nearest.

  // The defaults, then the file that TENSORFERRY_CONFIG names, then TENSORFERRY_* variables.
  static Config FromEnvironment();

  // Each of these overrides what is already set, and changes nothing when it throws.
  void Set(std::string_view key, std::string_view value);
  void ApplyFile(const std::string& yaml_path);
  void ApplyEnvironment();

  // Checks ranges, and settings that depend on each other. Starting an endpoint calls it.
  void Validate() const;

  bool Allows(Path path) const;
};

}  // namespace tensorferry
