#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "formats/contents.h"

namespace tensorferry::formats {

// The most that the safetensors library reads.
inline constexpr std::uint64_t kMaxSafetensorsHeader = 100'000'000;

// Reads a .safetensors file, touching only its header. `__metadata__` becomes the meta, as JSON.
// Throws Corrupt, naming the cause.
Contents ParseSafetensors(Bytes file);

// A .safetensors file, ready to write.
struct EncodedFile {
  std::vector<Bytes> parts;        // End to end. They point into the tensors, and into `owned`.
  std::vector<std::string> notes;  // For the user: what the format could not hold as it was.
  std::vector<std::shared_ptr<const void>> owned;
};

// Makes a file that the safetensors library opens, and from which ParseSafetensors gives back
// `contents` exactly, whatever names, dtypes and meta they have.
EncodedFile EncodeSafetensors(const Contents& contents,
                              std::uint64_t max_header = kMaxSafetensorsHeader);

}  // namespace tensorferry::formats
