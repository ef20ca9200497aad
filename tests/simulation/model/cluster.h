#pragma once

#include <cstddef>
#include <deque>
#include <string>
#include <vector>

#include "simulation/model/worker.h"

namespace tensorferry::simulation {

// The workers of one run, and what befalls them.
class Cluster {
 public:
  Cluster(World& world, BlockPool& blocks);
  ~Cluster();

  // Work and faults, at random.
  void Storm();
  // No more faults. All must settle, every pair must be able to talk, and all must come back.
  void Calm();

 private:
  enum class Fault : std::uint8_t {
    kReconnect,
    kPartition,
    kPause,
    kCrash,
    kClose,
    kForget,
    kCancel,
    kDiscard,
    kCount,
  };

  void Start(std::size_t seat);
  void Work(Worker& worker, Worker& other);
  void Inflict(Fault fault, Worker& worker, Worker& other);
  void Replace(Worker& worker, Duration after);

  void AwaitSettling();
  std::string Unsettled(Worker& worker);
  std::string Unsettled(Process& sender, Process& receiver) const;
  void RequireNoWaitingGets(Worker& worker);

  World& world_;
  Network network_{world_};
  Ledger ledger_{world_};
  std::size_t blocks_taken_ = 0;
  const Setting setting_;
  Board board_;
  const std::uint64_t machines_;
  std::deque<Worker> workers_;  // All that there have been.
  std::vector<Worker*> seats_;  // The newest of each name.
};

}  // namespace tensorferry::simulation
