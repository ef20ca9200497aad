#include "simulation/model/simulator.h"

#include <exception>

#include "simulation/model/cluster.h"

namespace tensorferry::simulation {

std::string Simulator::Run(std::uint64_t seed, bool trace) {
  World world(seed, trace, tally_);
  try {
    Cluster cluster(world, blocks_);
    cluster.Storm();
    cluster.Calm();
  } catch (const std::exception& error) {
    world.Require(false, "an exception got out: {}", error.what());
  }
  return world.failure();
}

}  // namespace tensorferry::simulation
