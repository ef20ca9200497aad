#pragma once

#include <cstdint>
#include <string>

#include "io/fd.h"

// Ways to run short of space and of memory.
namespace tensorferry::testing {

std::uint64_t LockedBytes();  // VmLck

// Becomes an ordinary user who may lock `bytes`, and who owns `dir`. For a child process.
void LimitLocking(std::uint64_t bytes, const std::string& dir);

// Takes all the free space of a file system.
class Hog {
 public:
  explicit Hog(const std::string& dir);

 private:
  io::Fd file_;
};

// A real memory cgroup, v1 or v2, below this process's own. Its members must end before it does.
class MemoryCgroup {
 public:
  explicit MemoryCgroup(std::uint64_t limit_bytes);
  ~MemoryCgroup();
  MemoryCgroup(const MemoryCgroup&) = delete;
  MemoryCgroup& operator=(const MemoryCgroup&) = delete;

  // False without the privilege.
  bool made() const { return made_; }
  // Moves the calling process in.
  void Join() const;

 private:
  bool Write(const char* file, std::uint64_t value) const;

  std::string dir_;
  bool made_ = false;
};

}  // namespace tensorferry::testing
