#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "pipeline/flow/edge_ends.h"
#include "pipeline/flow/flow.h"

namespace tensorferry::pipeline::flow {

// One request through a random graph. The flow and the ends of its edges are the product's. The
// workers are a model, and each pair of parties has a link that keeps order and takes any time.
// Stages are skipped, replicas are killed, refuse and fail, queued stages are moved, and the client
// cancels.
class World final : private Flow::Actions {
 public:
  struct Tally {
    int ok = 0;
    int failed = 0;
    int moves = 0;
    int ok_after_a_kill = 0;
    int pauses = 0;
    int skips = 0;
  };

  World(std::uint64_t seed, Tally& tally);
  // Throws std::logic_error when a promise is broken.
  void Run();

 private:
  static constexpr ReplicaId kGateway = 0;
  static constexpr std::uint64_t kWindow = 4;

  struct Item {
    int value = 0;
    bool end = false;
  };
  struct Output {
    Outlet<Item> outlet;
    ReplicaId receiver = kGateway;
    bool may_start = false;
    bool announced = false;
  };
  struct Input {
    Inlet inlet{kWindow};
    ReplicaId sender = kGateway;
    std::deque<int> unread;
    int read = 0;
    bool ended = false;
  };
  struct Job {
    enum class State : std::uint8_t { kUnclaimed, kClaimed, kAllowed, kRunning, kDone };
    std::uint32_t attempt = 0;
    State state = State::kUnclaimed;
    std::map<std::size_t, Input> inputs;
    std::map<std::size_t, Output> outputs;
    int emitted = 0;
    std::uint32_t claims = 0;
  };
  // The gateway is one too, whose job sends the input and takes the outputs.
  struct Party {
    std::size_t stage = Graph::kClient;
    bool alive = true;
    bool known_lost = false;
    bool cancelled = false;
    std::optional<Job> job;
  };

  void Direct(std::size_t edge, bool may_start) override;
  void Start(std::size_t stage, std::uint32_t claim) override;
  void Recall(std::size_t stage, ReplicaId replica, std::uint32_t attempt) override;
  void OnStageChanged(std::size_t stage, const Flow::Stage& before) override;
  Failure DescribeLoss(std::size_t stage) override;
  void OnEnd(const std::optional<Failure>& failure) override;

  Graph RandomGraph();
  std::size_t Below(std::size_t limit) { return random_() % limit; }
  void Send(ReplicaId from, ReplicaId to, std::function<void()> arrive);
  // Something that waits for an answer. A gateway whose request is over answers with a cancel.
  void Ask(ReplicaId from, const std::function<void()>& arrive);
  void Cancel(ReplicaId replica);
  Job NewJob(std::size_t stage, std::uint32_t attempt) const;
  bool IsSkipped(std::size_t stage) const;
  bool IsEmpty(std::size_t edge) const;
  int CountOn(std::size_t edge) const;
  void Emit(ReplicaId from, Item item);
  void Flush(ReplicaId from, std::size_t edge);
  void OnData(ReplicaId from, ReplicaId to, std::size_t edge, std::uint32_t attempt, bool may_start,
              std::uint64_t serial, Item item);
  void Allow(ReplicaId replica);
  void GiveCredit(ReplicaId from, std::size_t edge, std::uint64_t credit);
  bool Read(ReplicaId replica);
  // Each of these does one thing that can happen now. False if there is none.
  bool Work(ReplicaId replica);
  bool Deliver();
  bool Place(std::size_t stage);
  bool NoticeLoss(ReplicaId replica);
  bool Step();
  void Disturb();
  void Kill(ReplicaId replica);
  void CheckRest();

  std::mt19937_64 random_;
  Tally& tally_;
  Flow flow_;
  std::deque<Party> parties_;
  std::map<std::pair<ReplicaId, ReplicaId>, std::deque<std::function<void()>>> links_;
  std::map<std::size_t, int> outputs_of_;  // How many each stage emits.
  std::set<std::size_t> filtered_;         // The edges whose `when` nothing fits.
  std::set<std::size_t> started_;
  std::set<std::size_t> finished_;
  int load_ = 0;
  int ends_ = 0;
  int kills_ = 0;
  int refusals_ = 0;
  bool may_fail_ = false;
  bool is_ok_ = false;
};

}  // namespace tensorferry::pipeline::flow
