#include "io/descriptor_limit.h"

#include <fmt/core.h>
#include <poll.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>

#include "base/text.h"
#include "tensorferry/error.h"

namespace tensorferry::io {

// poll reports POLLNVAL for each number that is not open. The kernel hands out the lowest numbers
// first, so the search runs down from the limit.
std::size_t FreeDescriptors(std::size_t enough) {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  auto number = static_cast<int>(std::min<rlim_t>(limit.rlim_cur, INT_MAX));
  std::size_t found = 0;
  while (number > 0 && found < enough) {
    std::array<pollfd, 128> batch{};
    std::size_t size = 0;
    while (size < batch.size() && number > 0) batch[size++].fd = --number;
    while (::poll(batch.data(), size, 0) < 0 && errno == EINTR) {
    }
    found += std::ranges::count(batch, POLLNVAL, &pollfd::revents);
  }
  return std::min(found, enough);
}

void RequireDescriptors(std::size_t count, std::string_view what) {
  const std::size_t left = FreeDescriptors(count);
  if (left == count) return;
  throw Exhausted(fmt::format(
      "cannot {}: {}. That takes {} file descriptors, and {} are left. Raise RLIMIT_NOFILE "
      "(ulimit -n)",
      what, base::FormatErrno(EMFILE), count, left));
}

}  // namespace tensorferry::io
