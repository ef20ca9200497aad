#pragma once

#include <cstdint>
#include <string>

#include "simulation/model/memory.h"
#include "simulation/model/world.h"

namespace tensorferry::simulation {

// Runs a few endpoints through faults, heals them, and waits for all to settle.
class Simulator {
 public:
  // Returns what went wrong, or nothing. That depends on the seed alone.
  std::string Run(std::uint64_t seed, bool trace);

  // Of all runs so far.
  const Tally& tally() const { return tally_; }

 private:
  BlockPool blocks_;
  Tally tally_;
};

}  // namespace tensorferry::simulation
