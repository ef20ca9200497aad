#pragma once

#include <cstdint>
#include <string>

#include "io/fd.h"

namespace tensorferry::memory {

// A directory in which segments are made: shm_dir or spill_dir.
class SegmentDirectory {
 public:
  struct Space {
    std::uint64_t size = 0;  // kUnlimited for a tmpfs without one.
    std::uint64_t free = 0;
  };

  // Throws ConfigError, naming the setting `key`, if no file can ever be made there, or if its
  // file system cannot reserve blocks for overwriting. Being full for now is no error.
  SegmentDirectory(const std::string& key, const std::string& path);

  const std::string& description() const { return description_; }  // "shm_dir '/dev/shm'"
  std::uint64_t device() const { return device_; }
  bool in_memory() const { return in_memory_; }
  Space space() const;

  // An empty file without a name, or no file and errno.
  io::Fd MakeFile() const;

 private:
  std::string path_;
  std::string description_;
  std::uint64_t device_ = 0;
  bool in_memory_ = false;
};

// Gives part of a file its blocks, so that writing there through a mapping cannot be SIGBUS.
// Returns 0 or the errno.
int ReserveBlocks(int fd, std::uint64_t offset, std::uint64_t size);

}  // namespace tensorferry::memory
