#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <string>

#include "cli/system.h"
#include "formats/contents.h"
#include "io/fd.h"

namespace tensorferry::cli {

// A .safetensors or .npy file, mapped rather than read, so that its size is not limited by memory.
// If it is cut while its tensors are being read, the process says so and exits with 1. Have one
// open at a time.
class InputFile {
 public:
  // Throws an Error that names the file and the cause.
  explicit InputFile(std::string path);

  const formats::Contents& contents() const { return contents_; }
  // The sum of the tensors' sizes.
  std::uint64_t nbytes() const;

  // Throws Corrupt if the file has been written to since it was opened.
  void CheckUnchanged() const;

 private:
  // Turns a SIGBUS within `bytes` into `complaint` and an exit.
  class FaultGuard {
   public:
    FaultGuard(formats::Bytes bytes, std::string complaint);
    ~FaultGuard();
    FaultGuard(const FaultGuard&) = delete;
    FaultGuard& operator=(const FaultGuard&) = delete;

   private:
    std::string complaint_;
  };

  std::string path_;
  io::Fd fd_;
  struct stat opened_;
  Mapping mapping_;
  FaultGuard guard_;
  formats::Contents contents_;
};

}  // namespace tensorferry::cli
