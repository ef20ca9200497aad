#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "formats/contents.h"

namespace tensorferry::cli {

// A directory of numbered .safetensors files. Each appears whole or not at all, and replaces
// nothing, even where several processes share the directory.
class OutputDir {
 public:
  // Makes the directory if needed, and throws unless files can be written there. Numbers go on from
  // the highest that it holds.
  explicit OutputDir(std::filesystem::path path);

  // Writes `parts` end to end as the next file, and returns its path. Throws Exhausted when full.
  std::string Add(std::span<const formats::Bytes> parts);

 private:
  std::filesystem::path path_;
  std::uint64_t last_ = 0;
};

}  // namespace tensorferry::cli
