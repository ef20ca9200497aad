#include "memory/pinning/pages.h"

#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <thread>
#include <vector>

#include "base/text.h"
#include "base/thread.h"
#include "io/kernel_files.h"
#include "memory/sizes.h"
#include "tensorferry/error.h"

namespace tensorferry::memory {
namespace {

// Linux 5.14's, which older C libraries do not name.
constexpr int kPopulateRead = 22;
constexpr int kPopulateWrite = 23;

// A call holds the address space's lock, and any other thread's mmap waits for it.
constexpr std::size_t kChunkBytes = 2 * kMiB;
constexpr std::size_t kBytesPerThread = 16 * kMiB;
constexpr std::size_t kMostThreads = 8;

bool IsResident(Pages pages) {
  unsigned char state = 0;
  return ::mincore(pages.data(), PageSize(), &state) == 0 && (state & 1U) != 0;
}

bool FaultChunk(Pages chunk, Fault fault) {
  // Support is tested with an empty range, since on a real one EINVAL can also mean inaccessible
  // memory.
  static const bool can_populate = ::madvise(chunk.data(), 0, kPopulateRead) == 0;
  if (fault == Fault::kResident && !IsResident(chunk)) return false;
  if (!can_populate) {
    Touch(chunk, fault);
    return true;
  }
  const int advice = fault == Fault::kWrite ? kPopulateWrite : kPopulateRead;
  return TEMP_FAILURE_RETRY(::madvise(chunk.data(), chunk.size(), advice)) == 0;
}

}  // namespace

Pages Widen(std::span<const std::byte> range) {
  if (range.empty()) return {};
  const std::size_t lead = reinterpret_cast<std::uintptr_t>(range.data()) % PageSize();
  return {const_cast<std::byte*>(range.data()) - lead, WholePages(lead + range.size())};
}

bool Prefault(Pages pages, Fault fault, const std::atomic<bool>* abandon) {
  std::atomic<std::size_t> next{0};
  std::atomic<bool> whole{true};
  const auto work = [&] {
    for (std::size_t at = 0; whole && (at = next.fetch_add(kChunkBytes)) < pages.size();) {
      const Pages chunk = pages.subspan(at, std::min(kChunkBytes, pages.size() - at));
      if ((abandon != nullptr && *abandon) || !FaultChunk(chunk, fault)) whole = false;
    }
  };
  const auto threads = std::min<std::size_t>(
      {pages.size() / kBytesPerThread, std::thread::hardware_concurrency(), kMostThreads});
  std::vector<std::thread> others;
  others.reserve(threads);
  try {
    while (others.size() + 1 < threads) others.push_back(base::StartThread("tf-prefault", work));
  } catch (const Exhausted&) {
    // Fewer threads do the same work.
  }
  work();
  for (std::thread& other : others) other.join();
  return whole;
}

void Touch(Pages pages, Fault fault) {
  // Touching a hole in a full tmpfs is SIGBUS, so a peer's pages are left to their first use.
  if (fault == Fault::kResident) return;
  for (std::size_t at = 0; at < pages.size(); at += PageSize()) {
    auto* byte = reinterpret_cast<volatile unsigned char*>(&pages[at]);
    if (fault == Fault::kWrite) {
      __atomic_fetch_or(byte, 0, __ATOMIC_RELAXED);
    } else {
      __atomic_load_n(byte, __ATOMIC_RELAXED);
    }
  }
}

int Lock(Pages pages) {
  if (::mlock2(pages.data(), pages.size(), MLOCK_ONFAULT) == 0) return 0;
  const int error = errno;
  Unlock(pages);  // It may have failed part of the way through.
  return error;
}

// Directly, because the sanitizers turn munlock into nothing and leave mlock2 alone.
void Unlock(Pages pages) { ::syscall(SYS_munlock, pages.data(), pages.size()); }

std::string ExplainLockError(Pages pages, int error) {
  const std::uint64_t locked = io::Field(io::ReadText("/proc/self/status"), "VmLck:").value_or(0);
  std::string text = fmt::format("mlock of {} failed with {}, with {} already locked",
                                 base::FormatBytes(pages.size()), base::FormatErrno(error),
                                 base::FormatBytes(locked));
  rlimit limit{};
  if (::getrlimit(RLIMIT_MEMLOCK, &limit) != 0) return text;
  // ENOMEM is also the answer for a range that is not mapped, which msync tells apart.
  const bool over_limit = error == ENOMEM && locked + pages.size() > limit.rlim_cur &&
                          ::msync(pages.data(), pages.size(), MS_ASYNC) == 0;
  if (over_limit || (error == EPERM && limit.rlim_cur == 0)) {
    text += fmt::format(
        ". RLIMIT_MEMLOCK is {}: raise it (ulimit -l, or docker run --ulimit memlock=-1), or set "
        "pin.max to 0",
        base::FormatBytes(limit.rlim_cur));
  }
  return text;
}

}  // namespace tensorferry::memory
