#include "base/stderr_writer.h"

#include <poll.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <string_view>
#include <utility>

#include "base/fork.h"
#include "base/mutex.h"
#include "base/thread.h"
#include "tensorferry/config.h"
#include "tensorferry/error.h"

namespace tensorferry::base {
namespace {

constexpr std::size_t kMaxQueuedLineBytes = kMiB;
constexpr auto kStalledReader = std::chrono::seconds(2);

bool StderrIsWritable(int timeout_ms) {
  pollfd output{STDERR_FILENO, POLLOUT, 0};
  return ::poll(&output, 1, timeout_ms) == 1 && output.revents == POLLOUT;
}

// Returns how many bytes were taken. O_NONBLOCK cannot be used, since other processes share it.
std::size_t WriteWithoutWaiting(std::string& line) {
  // A pipe with no reader also fails this test. The writer thread handles it, since it blocks
  // SIGPIPE.
  if (!StderrIsWritable(0)) return 0;
  struct stat status {};
  const bool is_file = ::fstat(STDERR_FILENO, &status) == 0 && S_ISREG(status.st_mode);
  const iovec bytes{line.data(), line.size()};
  // A file has no reader to wait for. Terminals, and pipes on older kernels, refuse the flag.
  return std::max<ssize_t>(::pwritev2(STDERR_FILENO, &bytes, 1, -1, is_file ? 0 : RWF_NOWAIT), 0);
}

bool WriteWhole(std::string_view line) {
  while (!line.empty()) {
    const ssize_t written = ::write(STDERR_FILENO, line.data(), line.size());
    if (written > 0) {
      line.remove_prefix(written);
    } else if (errno != EAGAIN || !StderrIsWritable(-1)) {
      return false;
    }
  }
  return true;
}

// Each line is one write, so that the lines of several processes do not mix.
class StderrQueue {
 public:
  void Write(std::string line) {
    const MutexLock lock(mutex_);
    if (lines_.empty()) line.erase(0, WriteWithoutWaiting(line));
    if (line.empty()) return;
    if (bytes_ < kMaxQueuedLineBytes) {
      bytes_ += line.size();
      lines_.push_back(std::move(line));
    } else {
      ++dropped_;
    }
    StartWriter();
  }

  void Flush() {
    MutexLock lock(mutex_);
    StartWriter();
    while (has_writer_ && !stalled_) {
      stalled_ = progress_.wait_for(lock, kStalledReader) == std::cv_status::timeout;
    }
  }

  std::uint64_t dropped() const { return dropped_; }

 private:
  void StartWriter() TF_REQUIRES(mutex_) {
    if (has_writer_ || lines_.empty()) return;
    try {
      StartThread("tf-log", [this] { Drain(); }).detach();
      has_writer_ = true;
    } catch (const Exhausted&) {
      // The next line or flush tries again.
    }
  }

  void Drain() {
    MutexLock lock(mutex_);
    while (!lines_.empty()) {
      const std::string_view line = lines_.front();
      lock.unlock();
      if (!WriteWhole(line)) ++dropped_;
      lock.lock();
      bytes_ -= line.size();
      lines_.pop_front();
      stalled_ = false;
      progress_.notify_all();
    }
    has_writer_ = false;
  }

  Mutex mutex_;
  std::condition_variable progress_;
  // The first stays here while it is being written.
  std::deque<std::string> lines_ TF_GUARDED_BY(mutex_);
  std::size_t bytes_ TF_GUARDED_BY(mutex_) = 0;
  bool has_writer_ TF_GUARDED_BY(mutex_) = false;
  bool stalled_ TF_GUARDED_BY(mutex_) = false;  // A flush has given up on the first line.
  std::atomic<std::uint64_t> dropped_{0};
};

// Unlike a function given to atexit, this runs after the program's static destructors, which may
// log.
[[gnu::destructor]] void FlushStderrAtExit() { FlushStderr(); }

[[gnu::constructor]] void FlushStderrAtQuickExit() { std::at_quick_exit(FlushStderr); }

}  // namespace

void WriteToStderr(std::string line) { PerProcess<StderrQueue>().Write(std::move(line)); }

void FlushStderr() { PerProcess<StderrQueue>().Flush(); }

std::uint64_t DroppedStderrLines() { return PerProcess<StderrQueue>().dropped(); }

}  // namespace tensorferry::base
