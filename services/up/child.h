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
  explicit Child(std::vector<std::string> arguments);
  // Kills the group.
  ~Child();
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  pid_t pid() const { return pid_; }
  // Readable when ReadLines has something to do. -1 once the pipe has closed.
  int fd() const { return output_.get(); }
  void ReadLines(const std::function<void(std::string_view)>& take);

  // How it ended, as a shell would give it, if it has.
  std::optional<int> Status() const;

 private:
  pid_t pid_ = 0;
  io::Fd output_;
  std::string partial_;
};

}  // namespace tensorferry::up
