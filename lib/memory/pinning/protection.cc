#include "memory/pinning/protection.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <cstdint>

#include "base/text.h"
#include "io/kernel_files.h"
#include "tensorferry/error.h"

namespace tensorferry::memory {

std::vector<ProtectionRange> SplitByProtection(Pages pages) {
  const auto begin = reinterpret_cast<std::uintptr_t>(pages.data());
  const std::string maps = io::ReadText("/proc/self/maps");
  std::vector<ProtectionRange> stretches;
  std::size_t done = 0;
  for (const std::string_view line : io::Split(maps, '\n')) {  // "<first>-<end> rwxp ..."
    const char* const line_end = line.data() + line.size();
    std::uintptr_t first = 0;
    std::uintptr_t end = 0;
    const char* const dash = std::from_chars(line.data(), line_end, first, 16).ptr;
    const char* const rights = std::from_chars(dash + 1, line_end, end, 16).ptr + 1;
    if (end <= begin + done) continue;
    if (done == pages.size() || first > begin + done || rights[0] != 'r') break;
    const std::size_t size = std::min(end - begin, pages.size()) - done;
    const bool writable = rights[1] == 'w';
    if (stretches.empty() || stretches.back().writable != writable) {
      stretches.push_back({pages.subspan(done, 0), writable});
    }
    stretches.back().pages = {stretches.back().pages.data(), stretches.back().pages.size() + size};
    done += size;
  }
  if (done == pages.size()) return stretches;
  throw InvalidArgument(fmt::format("cannot pin {} at {:#x}: the page at {:#x} is not readable{}",
                                    base::FormatBytes(pages.size()), begin, begin + done,
                                    maps.empty() ? ", as far as is known without /proc" : ""));
}

}  // namespace tensorferry::memory
