#include "inspect/checks.h"

#include <fmt/core.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <functional>

#include "base/text.h"
#include "config/words.h"
#include "inspect/hardware_checks.h"
#include "inspect/node_reports.h"
#include "io/kernel_files.h"
#include "memory/limits/sizing.h"
#include "memory/sizes.h"

namespace tensorferry::inspect {
namespace {

using base::FormatBytes;
using Level = Finding::Level;

constexpr std::uint64_t kSmallShm = kGiB;

std::string DescribeRetained(const Config& config) {
  const std::uint64_t bytes = RetainedBytes(NodeReports::Take(config));
  if (bytes == 0) return "";
  return fmt::format(", {} kept by views of endpoints that have gone", FormatBytes(bytes));
}

Finding CheckSegmentDirectory(const Config& config, bool is_running) {
  const memory::SegmentDirectory shm("shm_dir", config.shm_dir);
  const io::RunDir run_dir(config);
  const auto [size, free] = shm.space();
  const memory::ClaimTable::Totals others = memory::ClaimTable(run_dir, "", shm.device()).Others();
  const std::string detail =
      fmt::format("{}: {}, {} free, {} claimed by live endpoints{}", base::Quote(config.shm_dir),
                  size >= memory::kUnlimited ? "no limit" : FormatBytes(size), FormatBytes(free),
                  FormatBytes(others.claimed_bytes), DescribeRetained(config));
  const std::uint64_t wanted =
      others.claimed_bytes + (is_running ? 0 : config.arena_max.value_or(0));
  if (wanted > size) {
    return {"",
            config.arena_overcommit && config.arena_max.value_or(0) <= size ? Level::kWarning
                                                                            : Level::kError,
            fmt::format("{}. With arena.max, the claims are {}", detail, FormatBytes(wanted)),
            "lower arena.max, or " + memory::HowToEnlargeShm(wanted)};
  }
  if (!shm.in_memory())
    return Warning(detail + ". It is on a disk, so segments get written back",
                   "set shm_dir to a tmpfs");
  if (!config.arena_max && size - others.claimed_bytes < kSmallShm) {
    return Warning(fmt::format("{}. Arenas that are auto share {}, and then spill", detail,
                               FormatBytes((size - others.claimed_bytes) / 2)),
                   memory::HowToEnlargeShm(others.claimed_bytes + 16 * kGiB));
  }
  // A running endpoint's own segments may be what fills it.
  if (!(is_running && config.arena_max) && free < config.arena_max.value_or(size / 10)) {
    return Warning(detail + ", so messages may spill",
                   "remove what else fills it (du -a), or " + memory::HowToEnlargeShm(2 * size));
  }
  return {.detail = detail};
}

Finding CheckCgroup(const Config& config, bool is_running) {
  const memory::MemoryLimits limits;
  const std::uint64_t limit = limits.Limit().bytes;
  const std::string detail = fmt::format(
      "{}; arenas could take {} more now",
      limit >= memory::kUnlimited ? "no memory limit" : "a memory limit of " + FormatBytes(limit),
      FormatBytes(limits.Headroom().bytes));
  const std::uint64_t wanted = config.arena_max.value_or(kSmallShm / 4);
  if (wanted <= (is_running ? limit : limits.Headroom().bytes)) return {.detail = detail};
  return {"", config.arena_max > limit ? Level::kError : Level::kWarning,
          fmt::format("{}, which is less than {}", detail, FormatBytes(wanted)),
          limit >= memory::kUnlimited
              ? "free memory on this machine, or lower arena.max"
              : "raise the limit to cover the arena, the process and 1 GiB: with Docker, --memory; "
                "in Kubernetes, resources.limits.memory"};
}

bool MayLockFreely() {
  constexpr unsigned kCapIpcLock = 14;
  const std::string status = io::ReadText("/proc/self/status");
  const std::size_t at = status.find("CapEff:");
  // In a user namespace, the capability does not lift the limit.
  const bool is_outermost =
      io::ReadText("/proc/self/uid_map").find("4294967295") != std::string::npos;
  return is_outermost && at != std::string::npos &&
         (std::stoull(status.substr(at + 7), nullptr, 16) >> kCapIpcLock & 1U) != 0;
}

Finding CheckMemlock(const Config& config) {
  const std::uint64_t limit = LockLimit();
  if (limit == RLIM_INFINITY) return {.detail = "no limit applies"};
  const std::string detail = fmt::format("{} may be locked, and pin.max is {}", FormatBytes(limit),
                                         FormatBytes(memory::PinBudget(config)));
  if (limit >= memory::PinBudget(config)) return {.detail = detail};
  return Warning(detail + ". Segments can be swapped out, unless CUDA has registered them",
                 std::string(kHowToRaiseLockLimit) + ". Without swap, it does no harm");
}

Finding CheckCompaction() {
  std::string detail;
  std::string settings;
  for (const std::string name : {"compact_unevictable_allowed", "compaction_proactiveness"}) {
    const auto value = io::LeadingNumber(io::ReadText("/proc/sys/vm/" + name));
    detail += fmt::format("{}vm.{} is {}", detail.empty() ? "" : " and ", name,
                          value ? std::to_string(*value) : "absent");
    if (value.value_or(0) != 0) settings += fmt::format(" vm.{}=0", name);
  }
  if (settings.empty()) return {.detail = detail};
  return Warning(detail + ", so the kernel moves locked pages, which can stall copies",
                 "on the host, sysctl -w" + settings);
}

Finding CheckSpill(const Config& config) {
  if (config.on_full == OnFull::kWait || config.spill_max == 0 || !config.Allows(Path::kFile))
    return {.detail = "these settings never spill to a file"};
  const std::string fix =
      "set spill_dir to a writable directory on a local ext4 or XFS disk; in Kubernetes, an "
      "emptyDir";
  try {
    const memory::SegmentDirectory spill("spill_dir", config.spill_dir);
    const std::string detail =
        fmt::format("{}: {} free, and spill.max is {}", base::Quote(config.spill_dir),
                    FormatBytes(spill.space().free), FormatBytes(config.spill_max));
    if (spill.in_memory())
      return Warning(detail + ". It is in memory, so spilling frees none", fix);
    if (spill.space().free < config.spill_max)
      return Warning(detail + ", so spilling can fill the disk",
                     "lower spill.max, or free some space");
    return {.detail = detail};
  } catch (const ConfigError& error) {
    return {"", config.spill_dir == Config().spill_dir ? Level::kWarning : Level::kError,
            error.what(), fix};
  }
}

// What is locked is arenas, and a page that several processes lock is locked once. So budgets count
// only as far as arenas can fill them. An `auto` arena counts as it is now, since it grows only
// while memory is free.
Finding CheckPinBudgets(const Config& config, bool is_running) {
  std::map<std::uint64_t, std::uint64_t> budgets;
  for (const auto& [id, report] : NodeReports::Take(config).reports) {
    budgets[report.process()] =
        std::max(budgets[report.process()],
                 static_cast<std::uint64_t>(FigureOf(report, "pinned_limit_bytes")));
  }
  std::uint64_t total = is_running ? 0 : memory::PinBudget(config);
  for (const auto& [process, budget] : budgets)
    total += std::min(budget, memory::kUnlimited - std::min(total, memory::kUnlimited));
  const std::uint64_t ram =
      io::Field(io::ReadText("/proc/meminfo"), "MemTotal:").value_or(memory::kUnlimited);
  const io::RunDir run_dir(config);
  const memory::ClaimTable::Totals live =
      memory::ClaimTable(run_dir, "", memory::SegmentDirectory("shm_dir", config.shm_dir).device())
          .Others();
  const std::uint64_t arenas =
      live.claimed_bytes + live.auto_bytes + (is_running ? 0 : config.arena_max.value_or(0));
  const std::string detail = fmt::format(
      "arenas of {} and pin budgets of {} can lock {}, of {} of RAM", FormatBytes(arenas),
      FormatBytes(total), FormatBytes(std::min(arenas, total)), FormatBytes(ram));
  if (std::min(arenas, total) <= ram / 2) return {.detail = detail};
  return Warning(
      detail + ". Locked memory turns pressure into OOM kills",
      fmt::format(
          "lower arena.max or pin.max, so that the arenas or the budgets come to at most {}",
          FormatBytes(ram / 2)));
}

// Whether the port can be bound is left to the trial start. Whether it can be reached, only a peer
// that has tried can tell.
Finding CheckPayloadPort(const Config& config) {
  const std::string fix =
      "set tcp.listen to a fixed port, and open it wherever the port of `listen` is open";
  for (const auto& [id, report] : NodeReports::Take(config).reports) {
    for (const report::v1::Peer& peer : report.peers()) {
      if (!peer.up() || peer.reason().find("`tcp.listen`") == std::string::npos) continue;
      return Warning(
          fmt::format("{} and {} use ZeroMQ's slower chunks: {}", base::Quote(report.name()),
                      base::Quote(peer.name()), peer.reason()),
          fix);
    }
  }
  if (config.listen.empty()) return {.detail = "none is opened, since `listen` is not set"};
  if (!config.channels.empty() && std::ranges::count(config.channels, "tcp") == 0)
    return {.detail = "none is opened, since `channels` leaves out tcp"};
  if (!config.tcp_listen.empty() && !config.tcp_listen.ends_with(":0"))
    return {.detail = "peers on other nodes must be able to reach " + config.tcp_listen};
  return Warning("payloads use a port that differs at each start, so a firewall cannot let it in",
                 fix + ". Without a firewall, it does no harm");
}

Finding CheckHandlers(const Config& config) {
  for (const auto& [id, report] : NodeReports::Take(config).reports) {
    if (report.stage().stuck() == 0) continue;
    return Warning(
        fmt::format("a call in {} has made no progress for {:.0f} s", base::Quote(report.name()),
                    report.stage().longest_call_seconds()),
        fmt::format("`kill -ABRT {}` ends it, and shows a Python handler's stack", report.pid()));
  }
  return {.detail = "no worker on this node has a call past its call_timeout"};
}

}  // namespace

Finding Warning(std::string detail, std::string fix) {
  return {"", Level::kWarning, std::move(detail), std::move(fix)};
}

std::uint64_t LockLimit() {
  rlimit limit{};
  ::getrlimit(RLIMIT_MEMLOCK, &limit);
  return MayLockFreely() ? RLIM_INFINITY : limit.rlim_cur;
}

std::vector<Finding> CheckMachine(const Config& config, bool is_running) {
  const std::array<std::pair<const char*, std::function<Finding()>>, 11> checks = {
      {{"shm_dir", [&] { return CheckSegmentDirectory(config, is_running); }},
       {"cgroup", [&] { return CheckCgroup(config, is_running); }},
       {"memlock", [&] { return CheckMemlock(config); }},
       {"compaction", CheckCompaction},
       {"spill_dir", [&] { return CheckSpill(config); }},
       {"gpu", [&] { return CheckGpu(config); }},
       {"gpu_channel", [&] { return CheckGpuChannel(config); }},
       {"rdma", [&] { return CheckRdma(config); }},
       {"payload_port", [&] { return CheckPayloadPort(config); }},
       {"handlers", [&] { return CheckHandlers(config); }},
       {"pin_budgets", [&] { return CheckPinBudgets(config, is_running); }}}};
  std::vector<Finding> findings;
  for (const auto& [name, check] : checks) {
    try {
      findings.push_back(check());
    } catch (const ConfigError& error) {
      findings.push_back({"", Level::kError, error.what(),
                          "set shm_dir to a writable tmpfs, and run as the user who owns run_dir"});
    }
    findings.back().check = name;
  }
  return findings;
}

}  // namespace tensorferry::inspect
