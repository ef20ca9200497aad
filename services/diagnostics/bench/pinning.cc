// Pin beside the usual way to lock a checkpoint's mapping.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <memory>

#include "base/text.h"
#include "cli/stop.h"
#include "diagnostics/bench/comparison.h"
#include "io/fd.h"
#include "tensorferry/error.h"
#include "tensorferry/pin.h"

namespace tensorferry::diagnostics::bench {
namespace {

void RequireDone(bool done, const std::string& what) {
  if (!done) throw Exhausted("cannot " + what + ": " + base::FormatErrno(errno));
}

// Without a name, and in the page cache.
io::Fd MakeCheckpoint(const std::string& dir, std::uint64_t bytes) {
  const std::string what = "write " + base::FormatBytes(bytes) + " in " + base::Quote(dir);
  io::Fd file =
      io::Fd::Open([&] { return ::open(dir.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600); });
  RequireDone(file.get() >= 0, what);
  const std::vector<char> block(kMiB, 1);
  for (std::uint64_t done = 0; done < bytes;) {
    cli::ThrowIfStopRequested();
    const ssize_t written = ::write(file.get(), block.data(), std::min(kMiB, bytes - done));
    RequireDone(written > 0, what);
    done += written;
  }
  RequireDone(::fdatasync(file.get()) == 0, what);
  return file;
}

}  // namespace

Comparisons ComparePinning(std::uint64_t bytes, std::uint64_t rounds, const Config& config) {
  const io::Fd file = MakeCheckpoint(config.spill_dir, bytes);
  const auto map = [&](int flags) {
    void* const data = ::mmap(nullptr, bytes, PROT_READ, MAP_SHARED | flags, file.get(), 0);
    RequireDone(data != MAP_FAILED, "map the file");
    return std::shared_ptr<std::byte>(static_cast<std::byte*>(data),
                                      [bytes](std::byte* mapped) { ::munmap(mapped, bytes); });
  };
  const auto by_mlock = [&] {
    std::shared_ptr<std::byte> mapping;
    return Time([&] {
      mapping = map(MAP_POPULATE);
      RequireDone(
          ::mlock(mapping.get(), bytes) == 0,
          "lock " + base::FormatBytes(bytes) + " (see ulimit -l, or give a smaller --size)");
    });
  };
  const auto by_pin = [&] {
    std::shared_ptr<std::byte> mapping;
    std::optional<Pin> pin;
    const Duration time = Time([&] {
      mapping = map(0);
      pin.emplace(std::span(mapping.get(), bytes));
    });
    if (!pin->locked()) throw Exhausted(pin->reason());
    return time;
  };
  return {
      "a read-only mapping of a file in the page cache",
      {Comparison{"map and lock", bytes, {{"populate, mlock", by_mlock}, {"Pin", by_pin}}}.Measure(
          rounds)}};
}

}  // namespace tensorferry::diagnostics::bench
