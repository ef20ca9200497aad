#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "base/fork.h"
#include "memory/views/fork_copy.h"

namespace tensorferry::memory {

using ByteRanges = std::vector<std::span<std::byte>>;

// While this lives, a forked child finds some bytes of a segment at the same addresses, as they
// were at the fork, in memory of its own.
//
// The child cannot share the segment, because it holds no loan and the bytes may be reused. So the
// first fork copies them. The copy is kept until this is destroyed, and later children share it.
class Inheritable {
 public:
  enum class Kind : std::uint8_t {
    kReadOnly,  // In a segment, or in ordinary memory, which needs no copy.
    kWritable,  // The same, and the bytes may change between forks.
    kMapped,    // In another Mapping, and they may change.
  };

  // The size of the copies that this process keeps.
  static std::uint64_t CopiedBytes();

  // `ranges` is called during a fork, on any thread. They must stay valid while this lives.
  Inheritable(Kind kind, std::function<ByteRanges()> ranges);
  ~Inheritable();
  Inheritable(const Inheritable&) = delete;
  Inheritable& operator=(const Inheritable&) = delete;

 private:
  class Registry;

  Kind kind_;
  std::function<ByteRanges()> ranges_;
  std::vector<ForkCopy> snapshots_;
  std::size_t index_ = 0;  // In the registry.
  base::ForkStamp fork_stamp_;
};

}  // namespace tensorferry::memory
