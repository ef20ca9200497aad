#pragma once

#include <sys/types.h>

#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/clock.h"
#include "io/fd.h"
#include "tensorferry/config.h"

namespace tensorferry::cli {

// A worker ended early or badly, having said why on standard error if it could.
class WorkerFailed : public std::runtime_error {
 public:
  WorkerFailed(const std::string& message, int status)
      : std::runtime_error(message), status_(status) {}

  int status() const { return status_; }

 private:
  int status_;
};

// The control connection between a command and its worker. A note is a few numbers and words.
class Channel {
 public:
  explicit Channel(io::Fd socket) : socket_(std::move(socket)) {}

  // The worker's end. From now on the worker dies with its parent, and leaves Ctrl-C to it.
  static Channel ToParent();

  // A note to a process that has gone is dropped; the next read finds that out.
  template <typename... Fields>
  void Write(const Fields&... fields) const {
    std::ostringstream note;
    note.precision(17);
    ((note << fields << ' '), ...);
    WriteText(note.str());
  }

  // False once the other end has closed. Throws Stopped.
  template <typename... Fields>
  [[nodiscard]] bool TryRead(Fields&... fields) const {
    const std::optional<std::string> text = ReadText();
    std::istringstream note(text.value_or(""));
    return text && (note >> ... >> fields);
  }

  // Throws PeerLost instead.
  template <typename... Fields>
  void Read(Fields&... fields) const {
    if (!TryRead(fields...)) ThrowClosed();
  }

  // Reads a note that matters only for having come.
  void Await() const {
    if (!ReadText()) ThrowClosed();
  }

  // Whether the other end has closed. It does not wait.
  bool closed() const;

 private:
  void WriteText(const std::string& text) const;
  std::optional<std::string> ReadText() const;
  [[noreturn]] static void ThrowClosed();

  io::Fd socket_;
};

// This program again, running a hidden command until its channel closes. Start it from the main
// thread, whose end is what the kernel watches.
class Worker {
 public:
  Worker(const std::string& command, const Config& config,
         const std::vector<std::string>& arguments = {});
  // Closes the channel, and kills the process unless it ends soon.
  ~Worker();
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  const Channel& channel() const { return channel_; }
  void Signal(int signal) const;

  // Reads a note. If the worker has ended instead, throws WorkerFailed.
  template <typename... Fields>
  void Read(Fields&... fields) {
    if (!channel_.TryRead(fields...)) Fail(End(kExitTime));
  }

  // Lets the worker end, and throws WorkerFailed unless it succeeded.
  void Finish();

 private:
  static constexpr Duration kExitTime = std::chrono::seconds(60);

  // Returns its wait status.
  int End(Duration patience);
  [[noreturn]] void Fail(int wait_status) const;

  std::string command_;
  Channel channel_{io::Fd()};
  pid_t pid_ = 0;
};

// `config` for endpoints that talk only to each other: a group of their own, and nothing served.
Config PrivateConfig(Config config, const std::string& purpose);

// A time as a note's field. Processes of one machine share the monotonic clock.
inline std::int64_t Ticks(base::Time time) { return Duration(time.time_since_epoch()).count(); }

}  // namespace tensorferry::cli
