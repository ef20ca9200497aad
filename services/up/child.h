#pragma once

#include <sys/types.h>

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/fd.h"

namespace tensorferry::up {

// This program again, in a process group of its own, with all its output in one pipe. Start it from
// the main thread, since the kernel kills it when the thread that started it ends.
class Child {
 public:
  // It inherits the descriptor `kept`.
  Child(std::vector<std::string> arguments, int kept);
  // Kills the group.
  ~Child();
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  pid_t pid() const { return pid_; }
  // Readable when ReadLines has something to do. -1 once the pipe has closed.
  int fd() const { return output_.get(); }
  void ReadLines(const std::function<void(std::string_view)>& take);

  struct Exit {
    // "exited with 1", or "was killed by SIGSEGV (Segmentation fault)".
    std::string Describe() const;

    int status = 0;
    int signal = 0;  // 0 if it exited by itself.
  };
  // How it ended, if it has.
  std::optional<Exit> Status() const;

 private:
  pid_t pid_ = 0;
  io::Fd output_;
  std::string partial_;
};

}  // namespace tensorferry::up
