#include "bench/race.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <random>

#include "bench/contender.h"
#include "cli/command.h"
#include "cli/system.h"

namespace tensorferry::bench {
namespace {

constexpr const char* kFollower = "bench-receiver";
constexpr std::uint64_t kWarmUpRounds = 3;
constexpr std::string_view kNoPath = "-";

// One process's part. In a turn the leader names a contender; then, for each one-way message, the
// follower says when it is ready, and afterwards when it had the message.
class Racer {
 public:
  Racer(Side side, const Workload& workload)
      : side_(std::move(side)), workload_(workload), payload_(workload) {
    for (const Entrant& entrant : entrants_) contenders_.push_back(entrant.make(side_, workload));
  }

  std::vector<Series> EmptySeries() const {
    std::vector<Series> series;
    series.reserve(entrants_.size());
    for (std::size_t i = 0; i < entrants_.size(); ++i) {
      series.push_back({std::string(entrants_[i].name), contenders_[i]->Obstacle()});
    }
    return series;
  }

  void LeadTurn(std::size_t index, Series& series) {
    Contender& contender = *contenders_[index];
    side_.other.Write(index);
    for (int i = 0; i < workload_.batch; ++i) {
      if (one_way() || i == 0) side_.other.Await();
      payload_.Advance();
      std::string path;
      const base::Time start = base::Clock::now();
      const std::optional<base::Time> early_end = contender.Send(payload_);
      std::int64_t end = 0;
      if (one_way()) {
        side_.other.Read(end, path);
      } else {
        contender.Receive();
        end = cli::Ticks(base::Clock::now());
        path = Consume(index);
      }
      series.samples.push_back(early_end ? *early_end - start : Duration(end - cli::Ticks(start)));
      if (path != kNoPath) series.paths.insert(path);
      contender.Settle();
    }
  }

  void FollowTurn(std::size_t index) {
    Contender& contender = *contenders_.at(index);
    for (int i = 0; i < workload_.batch; ++i) {
      payload_.Advance();
      if (one_way() || i == 0) side_.other.Write("ready");
      contender.Receive();
      const base::Time receipt = base::Clock::now();
      if (!one_way()) contender.Send(payload_);
      const std::string_view path = Consume(index);
      if (one_way()) side_.other.Write(cli::Ticks(receipt), path);
    }
  }

 private:
  bool one_way() const { return workload_.pattern == Pattern::kOneWay; }

  // Verifies and releases what was received, and returns its path.
  std::string_view Consume(std::size_t index) {
    Contender& contender = *contenders_[index];
    if (!payload_.Matches(contender.Received())) {
      throw Corrupt(
          fmt::format("{} arrived changed via {}", workload_.name, entrants_[index].name));
    }
    const std::string_view path = contender.ReceivedPath();
    contender.Release();
    return path.empty() ? kNoPath : path;
  }

  Side side_;
  Workload workload_;
  Payload payload_;
  std::vector<Entrant> entrants_ = Entrants(workload_.pattern);
  std::vector<std::unique_ptr<Contender>> contenders_;
};

int Follow(const cli::Invocation& invocation) {
  const cli::Channel leader = cli::Channel::ToParent();
  std::size_t workload = 0;
  leader.Read(workload);
  Racer racer({false, leader, invocation.config, invocation.Get("--scratch")},
              Workloads()[workload]);
  for (std::size_t contender = 0; leader.TryRead(contender);) racer.FollowTurn(contender);
  return EXIT_SUCCESS;
}

cli::Command RaceCommand() {
  return {.name = kFollower,
          .summary = "The second process of the benchmark",
          .examples = {"tensorferry bench"},
          .parameters = {{"--scratch", "DIR", "", cli::Arity::kRequired}},
          .kind = cli::Kind::kWorker,
          .run = Follow};
}

const cli::Registration kRaceRegistration(RaceCommand);

}  // namespace

Race RunRace(std::size_t workload, std::uint64_t rounds, const Config& config,
             const std::function<void(std::uint64_t)>& on_round) {
  const cli::ScratchDir scratch(config.shm_dir);
  cli::Worker follower(kFollower, config, {"--scratch=" + scratch.path()});
  follower.channel().Write(workload);
  Race race{Workloads()[workload]};
  Racer racer({true, follower.channel(), config, scratch.path()}, race.workload);
  race.series = racer.EmptySeries();
  std::vector<Series> warm_up = race.series;

  // The order is shuffled, as each contender leaves the caches in its own way for the next.
  std::vector<std::size_t> order(race.series.size());
  std::iota(order.begin(), order.end(), 0);
  std::mt19937_64 random(workload);
  for (std::uint64_t round = 0; round < kWarmUpRounds + rounds; ++round) {
    const bool warming = round < kWarmUpRounds;
    on_round(warming ? 0 : round - kWarmUpRounds);
    std::vector<Series>& series = warming ? warm_up : race.series;
    for (int turn = 0; turn < race.workload.turns; ++turn) {
      std::shuffle(order.begin(), order.end(), random);
      for (const std::size_t index : order) {
        if (series[index].obstacle.empty()) racer.LeadTurn(index, series[index]);
      }
    }
  }
  follower.Finish();
  return race;
}

}  // namespace tensorferry::bench
