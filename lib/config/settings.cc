#include "config/settings.h"

#include <algorithm>
#include <array>

#include "config/setting_kinds.h"
#include "config/words.h"

namespace tensorferry::config {
namespace kinds {
namespace {

template <auto kField, typename Kind>
constexpr Setting Row(std::string_view key, std::string_view value_name, std::string_view help) {
  return {key, value_name, help,
          [](std::string_view value, Config& config) { config.*kField = Kind::Read(Trim(value)); },
          [](const Config& config) { return Kind::Show(config.*kField); }};
}

template <auto kField, typename Kind>
constexpr Setting Row(std::string_view key, std::string_view help) {
  return Row<kField, Kind>(key, Kind::kName, help);
}

constexpr std::array kTable = {
    Row<&Config::shm_dir, Directory>("shm_dir", "The tmpfs that holds the shared-memory arena."),
    Row<&Config::spill_dir, Directory>(
        "spill_dir", "Where messages go when the arena is full. A tmpfs here counts as memory."),
    Row<&Config::run_dir, TextOrAuto>(
        "run_dir", "DIR", "Where a node's endpoints meet. auto is tensorferry-UID in shm_dir."),
    Row<&Config::group, Group>("group", "Keeps deployments apart: names are unique in a group."),

    Row<&Config::arena_max, OrAuto<Size<>>>(
        "arena.max",
        "The arena's cap. A size is a claim, and start-up is refused if it does not fit. auto "
        "claims nothing and takes a share of shm_dir, up to 8GiB."),
    Row<&Config::arena_segment, Size<64 * kKiB>>(
        "arena.segment",
        "The most that the arena grows by at once. A larger message gets a segment of its own."),
    Row<&Config::arena_overcommit, Bool>(
        "arena.overcommit", "Only warn when the node's claims together exceed shm_dir."),
    Row<&Config::arena_idle, Interval<>>("arena.idle", "How long an empty segment is kept."),

    Row<&Config::spill_max, Size<>>("spill.max", "The most to keep in spill_dir."),
    Row<&Config::spill_after, Interval<>>(
        "spill.after", "How long a send waits for room in a full arena before it spills."),
    Row<&Config::heap_max, Size<>>("heap.max",
                                   "The most to stage on the heap when spill_dir is full too."),
    Row<&Config::on_full, FullPolicy>(
        "on_full", "At the arena's cap: spill, or wait for releases and then fail as Exhausted."),

    Row<&Config::pin_max, PinBudget>(
        "pin.max",
        "The most segment memory that the process locks and registers. auto is the size of "
        "shm_dir, so all of it. 0 pins none."),
    Row<&Config::cuda_device, Device>("cuda.device",
                                      "The GPU to register segments with from the start."),
    Row<&Config::cuda_arena, Size<>>("cuda.arena",
                                     "GPU memory for tensors that go from GPU to GPU on one node. "
                                     "Both sides set it, and only a sender takes it."),

    Row<&Config::paths, Paths>("paths",
                               "The paths allowed. Leave one out to forbid it, or add rdma."),
    Row<&Config::channels, ListOrAuto>("channels",
                                       "The channels that may carry payloads, such as shm,chunked. "
                                       "auto, or none listed, allows all."),
    Row<&Config::inbox_max, Size<1>>("inbox.max",
                                     "The most that one sender may have waiting in this inbox."),
    Row<&Config::ttl, Interval<1>>("ttl", "How long a message or ticket may wait to be read."),
    Row<&Config::send_timeout, Interval<>>(
        "send_timeout", "How long a call waits when given no timeout. A receive has no limit."),
    Row<&Config::peer_timeout, Interval<10>>(
        "peer_timeout", "How long a peer may be out of reach before it counts as lost."),
    Row<&Config::checksum, Bool>("checksum", "Check each message with xxh3, end to end."),
    Row<&Config::lane, LaneName>("lane",
                                 "zeromq, or ring: shared memory carries descriptors between "
                                 "same-node peers that both set it."),
    Row<&Config::spin, Spin>("spin",
                             "How long a waiting call watches the rings before it sleeps, up to "
                             "10ms. It needs a free core."),
    Row<&Config::copy_threads, Threads>(
        "copy.threads",
        "The most threads that stage a message of 1MiB or more, with the caller's."),

    Row<&Config::listen, TextOrNone>("listen", "ADDRESS",
                                     "Accept peers at tcp://HOST:PORT. Port 0 picks one."),
    Row<&Config::advertise, TextOrAuto>(
        "advertise", "ADDRESS", "The tcp://HOST[:PORT] that peers are told. auto follows listen."),
    Row<&Config::tcp_listen, TextOrAuto>(
        "tcp.listen", "ADDRESS",
        "The tcp://HOST:PORT for those peers' payloads. auto is a free port beside listen."),
    Row<&Config::tcp_streams, OrAuto<Threads>>(
        "tcp.streams",
        "The most connections that carry one peer's payloads. auto follows the cores."),
    Row<&Config::rdma_provider, TextOrAuto>(
        "rdma.provider", "NAME",
        "libfabric's provider. auto is verbs or efa, and tcp needs no RDMA hardware."),
    Row<&Config::rdma_devices, ListOrAuto>(
        "rdma.devices",
        "The devices that reads are spread over, such as mlx5_0. auto takes those nearest "
        "cuda.device or the process."),
    Row<&Config::insecure, Bool>("insecure", "Allow listening beyond loopback without CURVE."),
    Row<&Config::curve_key, TextOrNone>("curve.key", "FILE",
                                        "The file with this endpoint's secret CURVE key."),
    Row<&Config::curve_allow, TextOrNone>("curve.allow", "FILE",
                                          "The file that lists the public keys of its peers."),

    Row<&Config::metrics_listen, TextOrNone>(
        "metrics.listen", "ADDRESS",
        "Serve /metrics, /healthz and /readyz at HOST:PORT. Port 0 picks one."),
    Row<&Config::log_level, OrAuto<Level>>(
        "log.level",
        "debug, info, warning, error or off. auto keeps the program's choice, or else info."),
    Row<&Config::log_format, OrAuto<Format>>(
        "log.format", "text or json. auto keeps the program's choice, or else text."),
};

}  // namespace
}  // namespace kinds

std::span<const Setting> Settings() { return kinds::kTable; }

const Setting* FindSetting(std::string_view key) {
  for (const Setting& setting : Settings()) {
    if (setting.key == key) return &setting;
  }
  return nullptr;
}

const Setting& NearestSetting(std::string_view key) {
  std::array<std::string_view, kinds::kTable.size()> keys;
  std::transform(kinds::kTable.begin(), kinds::kTable.end(), keys.begin(),
                 [](const Setting& setting) { return setting.key; });
  return *FindSetting(Nearest(key, keys));
}

std::string FlagName(const Setting& setting) {
  std::string flag = "--";
  for (const char c : setting.key) flag += c == '.' || c == '_' ? '-' : c;
  return flag;
}

std::string VariableName(const Setting& setting) {
  std::string name(kVariablePrefix);
  for (const char c : setting.key) {
    name += c == '.' || c == '_' ? '_' : static_cast<char>(c - 'a' + 'A');
  }
  return name;
}

std::string Show(const Setting& setting, const Config& config) { return setting.show(config); }

}  // namespace tensorferry::config
