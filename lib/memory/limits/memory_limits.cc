#include "memory/limits/memory_limits.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <optional>
#include <string_view>
#include <utility>

#include "base/text.h"
#include "io/kernel_files.h"

namespace tensorferry::memory {
namespace {

struct Membership {
  bool v1 = false;
  std::string path;
};

bool ListsMemory(std::string_view list) {
  const auto names = io::Split(list, ',');
  return std::find(names.begin(), names.end(), "memory") != names.end();
}

// Lines are "<id>:<controllers>:<path>". Where both versions are mounted, v1 has the controller if
// it lists it.
std::optional<Membership> FindMembership(std::string_view text) {
  std::optional<Membership> found;
  for (std::string_view line : io::Split(text, '\n')) {
    line.remove_prefix(line.find(':') + 1);
    const std::size_t colon = line.find(':');
    if (colon == std::string_view::npos) continue;
    const std::string path(line.substr(colon + 1));
    if (ListsMemory(line.substr(0, colon))) return Membership{.v1 = true, .path = path};
    if (colon == 0) found = Membership{.v1 = false, .path = path};
  }
  return found;
}

// mountinfo writes blanks and backslashes as \ooo.
std::string Unescape(std::string_view field) {
  constexpr std::size_t kEscapeLength = 4;
  std::string out;
  while (!field.empty()) {
    const bool escaped = field[0] == '\\' && field.size() >= kEscapeLength;
    auto byte = static_cast<unsigned char>(field[0]);
    if (escaped) std::from_chars(field.data() + 1, field.data() + kEscapeLength, byte, 8);
    out += static_cast<char>(byte);
    field.remove_prefix(escaped ? kEscapeLength : 1);
  }
  return out;
}

// The directories from a mount of the hierarchy down to our cgroup, by the mount that shows most.
std::vector<std::string> FindDirectories(const Membership& member, std::string_view mountinfo,
                                         const std::string& root) {
  std::vector<std::string> best;
  for (const std::string_view line : io::Split(mountinfo, '\n')) {
    // "<id> <parent> <device> <top> <mount point> ... - <type> <source> <options>"
    const std::size_t dash = line.find(member.v1 ? " - cgroup " : " - cgroup2 ");
    if (dash == std::string_view::npos) continue;
    const auto fields = io::Split(line, ' ');
    if (fields.size() < 5 || (member.v1 && !ListsMemory(fields.back()))) continue;
    std::string top = Unescape(fields[3]);
    if (!top.ends_with('/')) top += '/';
    std::vector<std::string> chain = {root + Unescape(fields[4])};
    // A container may be given its own cgroup as the mount, under a path that does not match.
    if (const std::string path = member.path + "/"; path.starts_with(top)) {
      for (const auto name : io::Split(std::string_view(path).substr(top.size()), '/')) {
        chain.push_back(fmt::format("{}/{}", chain.back(), name));
      }
    }
    if (chain.size() > best.size()) best = std::move(chain);
  }
  return best;
}

// No limit is "max" in v2, a huge number in v1, and no file in a root cgroup.
std::uint64_t ReadLimit(const std::string& path) {
  return std::min(io::LeadingNumber(io::ReadText(path)).value_or(kUnlimited), kUnlimited);
}

std::string DescribeLimit(const std::string& cgroup, std::uint64_t limit) {
  return fmt::format("the {} memory limit of cgroup {}", base::FormatBytes(limit),
                     base::Quote(cgroup));
}

// What is left to the rest of the process, and to the page cache that spilling needs.
std::uint64_t ReserveBelow(std::uint64_t limit) { return std::min(limit / 4, kGiB); }

Allowance Below(std::uint64_t limit, std::uint64_t used, const std::string& description) {
  const std::uint64_t reserve = ReserveBelow(limit);
  return {.bytes = Minus(limit - reserve, used),
          .shortage = Shortage::kCgroup,
          .limit = fmt::format("{} ({} in use, {} kept in reserve)", description,
                               base::FormatBytes(used), base::FormatBytes(reserve))};
}

}  // namespace

MemoryLimits::MemoryLimits(std::string root) : root_(std::move(root)) {
  if (const auto member = FindMembership(io::ReadText(root_ + "/proc/self/cgroup"))) {
    v1_ = member->v1;
    cgroups_ = FindDirectories(*member, io::ReadText(root_ + "/proc/self/mountinfo"), root_);
  }
}

Allowance MemoryLimits::Limit() const {
  Allowance allowance;
  for (const std::string& cgroup : cgroups_) {
    const std::uint64_t limit = HardLimit(cgroup);
    allowance.Narrow({limit, Shortage::kCgroup, DescribeLimit(cgroup, limit)});
  }
  return allowance;
}

Allowance MemoryLimits::Ceiling() const {
  Allowance allowance = Limit();
  if (allowance.bytes < kUnlimited) allowance.bytes -= ReserveBelow(allowance.bytes);
  return allowance;
}

Allowance MemoryLimits::Headroom() const {
  Allowance allowance;
  for (const std::string& cgroup : cgroups_) {
    std::uint64_t limit = HardLimit(cgroup);
    // Past memory.high, pages that cannot be reclaimed get the process throttled to a standstill.
    if (!v1_) limit = std::min(limit, ReadLimit(cgroup + "/memory.high"));
    if (limit < kUnlimited)
      allowance.Narrow(Below(limit, Used(cgroup), DescribeLimit(cgroup, limit)));
  }
  const std::string meminfo = io::ReadText(root_ + "/proc/meminfo");
  const auto total = io::Field(meminfo, "MemTotal:");
  const auto available = io::Field(meminfo, "MemAvailable:");
  if (total && available) {
    allowance.Narrow(Below(*total, Minus(*total, *available),
                           fmt::format("the machine's {} of memory", base::FormatBytes(*total))));
  }
  return allowance;
}

std::uint64_t MemoryLimits::HardLimit(const std::string& cgroup) const {
  if (!v1_) return ReadLimit(cgroup + "/memory.max");
  const std::uint64_t own = ReadLimit(cgroup + "/memory.limit_in_bytes");
  if (cgroup != cgroups_.front()) return own;
  // v1 also tells of the limits above what is mounted.
  const std::string stat = io::ReadText(cgroup + "/memory.stat");
  return std::min(own, io::Field(stat, "hierarchical_memory_limit").value_or(kUnlimited));
}

std::uint64_t MemoryLimits::Used(const std::string& cgroup) const {
  const std::string usage =
      io::ReadText(cgroup + (v1_ ? "/memory.usage_in_bytes" : "/memory.current"));
  const std::string stat = io::ReadText(cgroup + "/memory.stat");
  const auto field = [&](std::string_view v1_key, std::string_view v2_key) {
    return io::Field(stat, v1_ ? v1_key : v2_key).value_or(0);
  };
  // tmpfs pages are on neither of the file lists.
  const std::uint64_t cache =
      field("total_active_file", "active_file") + field("total_inactive_file", "inactive_file");
  const std::uint64_t unwritten =
      field("total_dirty", "file_dirty") + field("total_writeback", "file_writeback");
  return Minus(io::LeadingNumber(usage).value_or(0), Minus(cache, unwritten));
}

}  // namespace tensorferry::memory
