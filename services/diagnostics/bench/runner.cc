#include "diagnostics/bench/runner.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <map>
#include <numeric>
#include <random>

#include "cli/command.h"
#include "diagnostics/bench/contender.h"
#include "diagnostics/common/scratch_dir.h"

namespace tensorferry::diagnostics::bench {
namespace {

constexpr const char* kFollower = "bench-receiver";
constexpr std::uint64_t kWarmUpRounds = 3;
constexpr std::string_view kNoPath = "-";

Duration CpuTime() {
  timespec time{};
  ::clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + Duration(time.tv_nsec);
}

void ReadEveryByte(const std::vector<formats::Bytes>& parts) {
  std::array<std::uint64_t, 8> sums{};
  for (const formats::Bytes part : parts) {
    for (std::size_t at = 0; at + sizeof sums <= part.size(); at += sizeof sums) {
      decltype(sums) words;
      std::memcpy(words.data(), part.data() + at, sizeof words);
#pragma GCC unroll 8
      for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += words[i];
    }
  }
  [[maybe_unused]] const volatile std::uint64_t sum =
      std::accumulate(sums.begin(), sums.end(), std::uint64_t{0});
}

// One process's part of a workload. For each batch the leader names a contender. The follower says
// when it is ready, and afterwards when it had the last message.
class WorkloadRunner {
 public:
  WorkloadRunner(Side side, const Workload& workload)
      : side_(std::move(side)), workload_(workload), payload_(workload), reply_(workload.Reply()) {
    for (const ContenderFactory& factory : factories_)
      contenders_.push_back(factory.make(side_, workload));
  }

  std::vector<Series> EmptySeries() const {
    std::vector<Series> series;
    series.reserve(factories_.size());
    for (std::size_t i = 0; i < factories_.size(); ++i) {
      series.push_back({std::string(factories_[i].name), contenders_[i]->SkipReason()});
    }
    return series;
  }

  void LeadBatch(std::size_t index, Series& series) {
    Contender& contender = *contenders_[index];
    side_.other.Write(index);
    side_.other.Await();
    const Duration cpu = CpuTime();
    const base::Time first = base::Clock::now();
    base::Time start = first;
    std::optional<base::Time> early_end;
    for (int i = 0; i < workload_.batch; ++i) {
      payload_.Advance();
      if (workload_.pattern != Pattern::kStream && !is_step()) start = base::Clock::now();
      early_end = contender.Send(payload_);
      if (workload_.pattern != Pattern::kRoundTrip) continue;
      contender.Receive();
      series.samples.push_back(base::Clock::now() - start);
      Verify(index, payload_);
    }
    for (int i = 0; is_step() && i < workload_.batch; ++i) {
      reply_.Advance();
      contender.Receive();
      Verify(index, reply_);
    }
    if (is_step()) series.samples.push_back(base::Clock::now() - start);
    contender.Push();
    std::int64_t receipt = 0;
    std::int64_t consumed = 0;
    std::int64_t their_cpu = 0;
    std::string path;
    side_.other.Read(receipt, consumed, their_cpu, path);
    series.cpu.push_back((CpuTime() - cpu + Duration(their_cpu)) /
                         (is_step() ? 1 : workload_.batch));
    if (workload_.pattern != Pattern::kRoundTrip && !is_step()) {
      series.samples.push_back(early_end ? *early_end - start
                                         : Duration(receipt - Ticks(start)) / workload_.batch);
    }
    if (workload_.batch == 1) series.consumed.emplace_back(consumed - Ticks(start));
    if (path != kNoPath) series.paths.insert(path);
    contender.AwaitRelease();
  }

  void FollowBatch(std::size_t index) {
    Contender& contender = *contenders_.at(index);
    const Duration cpu = CpuTime();
    side_.other.Write("ready");
    base::Time receipt;
    base::Time consumed;
    Duration cpu_used{};
    std::string_view path;
    for (int i = 0; i < workload_.batch; ++i) {
      payload_.Advance();
      contender.Receive();
      if (workload_.pattern == Pattern::kRoundTrip) contender.Send(payload_);
      if (is_step()) {
        reply_.Advance();
        contender.Send(reply_);
      }
      if (i + 1 == workload_.batch) {
        receipt = base::Clock::now();
        ReadEveryByte(contender.Received());
        consumed = base::Clock::now();
        cpu_used = CpuTime() - cpu;
      }
      path = Verify(index, payload_);
    }
    contender.Push();
    side_.other.Write(Ticks(receipt), Ticks(consumed), cpu_used.count(), path);
  }

 private:
  bool is_step() const { return workload_.pattern == Pattern::kStep; }

  // Verifies and releases what was received, and returns its path.
  std::string_view Verify(std::size_t index, const Payload& expected) {
    Contender& contender = *contenders_[index];
    if (!expected.Matches(contender.Received())) {
      throw Corrupt(
          fmt::format("{} arrived changed via {}", workload_.name, factories_[index].name));
    }
    const std::string_view path = contender.ReceivedPath();
    contender.Release();
    return path.empty() ? kNoPath : path;
  }

  Side side_;
  Workload workload_;
  Payload payload_;
  Payload reply_;
  std::vector<ContenderFactory> factories_ = ContendersFor(workload_.pattern);
  std::vector<std::unique_ptr<Contender>> contenders_;
};

int Follow(const cli::Invocation& invocation) {
  const ControlSocket leader = ControlSocket::ToParent();
  Workload workload{.name = "a message"};
  int pattern = 0;
  leader.Read(pattern, workload.tensors, workload.tensor_bytes, workload.batch);
  workload.pattern = static_cast<Pattern>(pattern);
  WorkloadRunner runner({false, leader, invocation.config, invocation.Get("--scratch")}, workload);
  for (std::size_t contender = 0; leader.TryRead(contender);) runner.FollowBatch(contender);
  return EXIT_SUCCESS;
}

cli::Command FollowerCommand() {
  return {.name = kFollower,
          .summary = "The second process of the benchmark",
          .examples = {"tensorferry bench"},
          .parameters = {{"--scratch", "DIR", "", cli::Arity::kRequired}},
          .kind = cli::Kind::kSubprocess,
          .run = Follow};
}

const cli::Registration kFollowerRegistration(FollowerCommand);

}  // namespace

std::vector<std::pair<Pattern, ContenderFactory>>& OptionalContenders() {
  static std::vector<std::pair<Pattern, ContenderFactory>> contenders;
  return contenders;
}

std::vector<ContenderFactory> ContendersFor(Pattern pattern) {
  const ContenderFactory tensorferry{"tensorferry", MakeTensorferry};
  const ContenderFactory ring{"ring", MakeSleepingRing};
  const ContenderFactory spinning{"ring_spinning", MakeSpinningRing};
  const ContenderFactory files{"file_per_tensor", MakeFiles};
  const ContenderFactory zeromq{"zeromq", MakeZeromq};
  const std::map<Pattern, std::vector<ContenderFactory>> own = {
      {Pattern::kOneWay, {{"memcpy", MakeMemcpy}, tensorferry, ring, files, zeromq}},
      {Pattern::kRoundTrip, {zeromq, tensorferry, ring, spinning, {"futex", MakeFutex}, files}},
      {Pattern::kStream, {zeromq, tensorferry, ring, spinning}},
      {Pattern::kStep, {zeromq, tensorferry, ring, spinning}},
      {Pattern::kOverTcp, {{"socket", MakeSocket}, tensorferry}},
      {Pattern::kOverTls, {{"openssl", MakeSocket}, tensorferry}},
      {Pattern::kAtTheCap, {files, tensorferry}}};
  std::vector<ContenderFactory> all = own.at(pattern);
  for (const auto& [wanted, factory] : OptionalContenders()) {
    if (wanted == pattern) all.push_back(factory);
  }
  return all;
}

WorkloadResult RunWorkload(const Workload& workload, std::uint64_t rounds, const Config& config,
                           const std::function<void(std::uint64_t)>& on_round) {
  const bool at_the_cap = workload.pattern == Pattern::kAtTheCap;
  const ScratchDir scratch(at_the_cap ? config.spill_dir : config.shm_dir);
  Subprocess follower(kFollower, config, {"--scratch=" + scratch.path()});
  follower.control().Write(static_cast<int>(workload.pattern), workload.tensors,
                           workload.tensor_bytes, workload.batch);
  WorkloadResult result{workload};
  WorkloadRunner runner({true, follower.control(), config, scratch.path()}, result.workload);
  result.series = runner.EmptySeries();
  std::vector<Series> warm_up = result.series;

  // The order is shuffled, as each contender leaves the caches in its own way for the next.
  std::vector<std::size_t> order(result.series.size());
  std::iota(order.begin(), order.end(), 0);
  std::mt19937_64 random(workload.bytes());
  for (std::uint64_t round = 0; round < kWarmUpRounds + rounds; ++round) {
    const bool warming = round < kWarmUpRounds;
    on_round(warming ? 0 : round - kWarmUpRounds);
    std::vector<Series>& series = warming ? warm_up : result.series;
    for (int batch = 0; batch < result.workload.batches; ++batch) {
      std::shuffle(order.begin(), order.end(), random);
      for (const std::size_t index : order) {
        if (series[index].skip_reason.empty()) runner.LeadBatch(index, series[index]);
      }
    }
  }
  follower.Finish();
  return result;
}

}  // namespace tensorferry::diagnostics::bench
