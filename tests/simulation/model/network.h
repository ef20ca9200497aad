#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <utility>

#include "protocol/wire_fwd.h"
#include "simulation/model/memory.h"
#include "simulation/model/world.h"

namespace tensorferry::simulation {

class Process;

// Carries hellos and frames, as bytes. Until it is healed it loses some, and delays or repeats
// others for so long that they arrive as if on a connection that has since been replaced.
class Network {
 public:
  explicit Network(World& world);

  void Add(Process& process);
  Process& Find(PeerId id) const { return *processes_.at(id); }

  // Each side hears the other's hello, in its own time.
  void Connect(Process& a, Process& b);
  void Carry(PeerId from, PeerId to, const pb::Frame& frame, Region chunk = {});

  // In one direction.
  void Cut(PeerId from, PeerId to, Duration span);
  void Heal() { healed_ = true; }
  bool healed() const { return healed_; }

  // Memory that remote reads can reach, whether or not its owner still holds it.
  struct Exposed {
    std::byte* data = nullptr;
    std::uint64_t staged = 0;
  };
  std::deque<Exposed> exposed;

 private:
  struct Link {
    OrderedDelay control;
    OrderedDelay bulk;
    Time cut_until;
  };

  void Send(PeerId from, PeerId to, bool bulk, World::Event arrive);

  World& world_;
  const Duration latency_;
  // Percentages.
  const std::uint64_t drops_;
  const std::uint64_t stragglers_;
  const std::uint64_t repeats_;
  bool healed_ = false;
  std::map<PeerId, Process*> processes_;
  std::map<std::pair<PeerId, PeerId>, Link> links_;
};

}  // namespace tensorferry::simulation
