#pragma once

#include <sys/types.h>

#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "base/clock.h"
#include "io/fd.h"
#include "tensorferry/config.h"

namespace tensorferry::diagnostics {

// The connection between a command and its subprocess. It carries lines of a few numbers and words.
class ControlSocket {
 public:
  explicit ControlSocket(io::Fd socket) : socket_(std::move(socket)) {}

  // The subprocess's end. From now on it dies with its parent, and leaves Ctrl-C to it.
  static ControlSocket ToParent();

  // A line to a process that has gone is dropped; the next read finds that out.
  template <typename... Fields>
  void Write(const Fields&... fields) const {
    std::ostringstream line;
    line.precision(17);
    ((line << fields << ' '), ...);
    WriteText(line.str());
  }

  // False once the other end has closed. Throws Stopped.
  template <typename... Fields>
  [[nodiscard]] bool TryRead(Fields&... fields) const {
    const std::optional<std::string> text = ReadText();
    std::istringstream line(text.value_or(""));
    return text && (line >> ... >> fields);
  }

  // Throws PeerLost instead.
  template <typename... Fields>
  void Read(Fields&... fields) const {
    if (!TryRead(fields...)) ThrowClosed();
  }

  // Waits for a line, and ignores what it says.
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

// This program again, running a hidden command until its control socket closes. Start it from the
// main thread, since the kernel kills it when the thread that started it ends.
class Subprocess {
 public:
  Subprocess(const std::string& command, const Config& config,
             const std::vector<std::string>& arguments = {});
  // Closes the socket, and kills the process unless it ends soon.
  ~Subprocess();
  Subprocess(const Subprocess&) = delete;
  Subprocess& operator=(const Subprocess&) = delete;

  const ControlSocket& control() const { return control_; }
  pid_t pid() const { return pid_; }
  void Signal(int signal) const;

  // Reads a line. If the process has ended instead, throws ProcessFailed.
  template <typename... Fields>
  void Read(Fields&... fields) {
    if (!control_.TryRead(fields...)) Fail(End(kExitTime));
  }

  // Lets the process end, and throws ProcessFailed unless it succeeded.
  void Finish();

 private:
  static constexpr Duration kExitTime = std::chrono::seconds(60);

  // Returns its wait status.
  int End(Duration timeout);
  [[noreturn]] void Fail(int wait_status) const;

  std::string command_;
  ControlSocket control_{io::Fd()};
  pid_t pid_ = 0;
};

// `config` for endpoints that talk only to each other: a group of their own, and nothing served.
Config PrivateConfig(Config config, const std::string& purpose);

// A time as a field of a line. Processes of one machine share the monotonic clock.
inline std::int64_t Ticks(base::Time time) { return Duration(time.time_since_epoch()).count(); }

}  // namespace tensorferry::diagnostics
