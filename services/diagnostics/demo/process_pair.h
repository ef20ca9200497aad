#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "diagnostics/common/subprocess.h"
#include "tensorferry/config.h"

namespace tensorferry::diagnostics::demo {

// One message that has arrived and been verified.
struct Transfer {
  std::string path;
  std::uint64_t bytes = 0;
  Duration time{0};

  // The sender's figures, while the receiver held the message.
  std::uint64_t arena_limit_bytes = 0;
  double fragmentation = 0;
  std::uint64_t pinned_bytes = 0;
  std::uint64_t spills = 0;
  std::uint64_t spilled_bytes = 0;
};

// A sending and a receiving process.
class ProcessPair {
 public:
  // With `fill_arena`, the sender first takes all of its `arena.max`, as slow readers would.
  ProcessPair(const Config& sender, const Config& receiver, const std::vector<std::string>& files,
              bool fill_arena);

  // Moves the MessageSource of this index.
  Transfer Move(std::size_t index);

  void Finish();

 private:
  Subprocess receiver_;
  Subprocess sender_;
};

}  // namespace tensorferry::diagnostics::demo
