#include "diagnostics/bench/scale.h"

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <deque>
#include <functional>
#include <thread>

#include "cli/command.h"
#include "cli/stop.h"
#include "diagnostics/bench/contender.h"
#include "diagnostics/common/helpers.h"
#include "diagnostics/common/subprocess.h"

namespace tensorferry::diagnostics::bench {
namespace {

constexpr const char* kHolder = "bench-holder";
constexpr std::uint64_t kBatch = 384;
constexpr int kHeldMessages = 64;

struct LoadSize {
  std::uint64_t senders = 1;
  std::uint64_t unread = 0;
  std::uint64_t tensors = 1;
  std::uint64_t waiting_threads = 0;  // Each for a request that never comes.
  std::uint64_t requests = 0;         // In rotation. 0: each message has a new one.
};

// Some senders and their one receiver.
class Load {
 public:
  Load(Config config, const LoadSize& size)
      : config_(std::move(config)),
        requests_(size.requests),
        receiver_({}, config_),
        tensors_(RandomTensors(size.tensors, {128}, 1)) {
    for (std::uint64_t i = 0; i < size.senders; ++i) senders_.emplace_back("", config_);
    for (std::uint64_t i = 0; i < size.unread; ++i) Send(i, "unread " + std::to_string(i));
    for (Endpoint& sender : senders_) sender.Flush();
    for (std::uint64_t i = 0; i < size.waiting_threads; ++i) {
      waiters_.emplace_back([this, i](const std::stop_token& stop) {
        try {
          const std::stop_callback end(stop, [&] { receiver_.Cancel(IdleRequest(i)); });
          receiver_.Recv({.request_id = IdleRequest(i)});
        } catch (const Cancelled&) {
          return;
        }
      });
    }
  }

  // Sends and receives `messages`. Returns microseconds a tensor.
  double Time(std::uint64_t messages) {
    const std::uint64_t first = std::exchange(serial_, serial_ + messages);
    const base::Time start = base::Clock::now();
    for (std::uint64_t i = first; i < serial_; ++i) {
      const std::string request_id = std::to_string(requests_ != 0 ? i % requests_ : i);
      Send(i, request_id);
      const Message message = receiver_.Recv({.request_id = request_id, .timeout = kWaitTimeout});
      if (message.size() != tensors_.size()) throw Corrupt("a message lost tensors");
    }
    return base::Seconds(base::Clock::now() - start) * 1e6 /
           static_cast<double>(messages * tensors_.size());
  }

 private:
  static std::string IdleRequest(std::uint64_t index) { return "idle " + std::to_string(index); }

  void Send(std::uint64_t index, std::string request_id) {
    senders_[index % senders_.size()].Send(receiver_.name(), tensors_,
                                           {.request_id = std::move(request_id)});
  }

  Config config_;
  std::uint64_t requests_;
  Endpoint receiver_;
  std::deque<Endpoint> senders_;
  std::vector<TensorRef> tensors_;
  std::uint64_t serial_ = 0;
  std::vector<std::jthread> waiters_;
};

double Median(std::vector<double> samples) {
  std::sort(samples.begin(), samples.end());
  return samples[samples.size() / 2];
}

Scaling Compare(Scaling scaling, std::uint64_t rounds, std::uint64_t messages,
                const std::function<Load(std::uint64_t)>& make) {
  Load small = make(scaling.small);
  Load large = make(scaling.large);
  std::vector<double> small_us;
  std::vector<double> large_us;
  small.Time(messages);
  large.Time(messages);
  for (std::uint64_t round = 0; round < rounds; ++round) {
    cli::ThrowIfStopRequested();
    small_us.push_back(small.Time(messages));
    large_us.push_back(large.Time(messages));
  }
  scaling.small_us = Median(small_us);
  scaling.large_us = Median(large_us);
  return scaling;
}

int Hold(const cli::Invocation& invocation) {
  const ControlSocket parent = ControlSocket::ToParent();
  Endpoint endpoint({}, invocation.config);
  parent.Write(endpoint.name());
  std::vector<Message> held;
  while (held.size() < kHeldMessages) held.push_back(endpoint.Recv({.timeout = kWaitTimeout}));
  parent.Write(held.size());
  parent.Await();
  return EXIT_FAILURE;  // It is there to be killed.
}

cli::Command ScaleCommand() {
  return {.name = kHolder,
          .summary = "The benchmark's receiver that dies holding views",
          .examples = {"tensorferry bench --scale"},
          .kind = cli::Kind::kSubprocess,
          .run = Hold};
}

const cli::Registration kScaleRegistration(ScaleCommand);

}  // namespace

std::vector<Scaling> MeasureScaling(std::uint64_t rounds, Config config) {
  const Config usual = config;
  // With no other path to take, even the smallest message takes an arena slot.
  config.paths = {PreferredPath(config)};
  return {
      Compare({"live messages", "message", 100, 100'000}, rounds, kBatch,
              [&](std::uint64_t count) { return Load(config, {.senders = 2, .unread = count}); }),
      Compare({"peers", "message", 2, 64}, rounds, kBatch,
              [&](std::uint64_t count) { return Load(config, {.senders = count}); }),
      Compare({"tensors in a message", "tensor", 4096, 65'536}, rounds, 4,
              [&](std::uint64_t count) { return Load(config, {.tensors = count}); }),
      Compare({"threads waiting for others", "message", 0, 1000}, rounds, kBatch,
              [&](std::uint64_t count) { return Load(usual, {.waiting_threads = count}); }),
      Compare({"peers of 64 requests each", "message", 4, 40}, rounds, kBatch,
              [&](std::uint64_t count) {
                return Load(usual, {.senders = count, .requests = 64 * count});
              })};
}

std::vector<Duration> MeasureReclaim(std::uint64_t rounds, const Config& config) {
  Config quiet = config;
  quiet.log_level = LogLevel::kError;
  Endpoint sender({}, quiet);
  const std::vector<TensorRef> tensors = RandomTensors(1, {512, 1024}, 1);
  std::vector<Duration> samples;
  while (samples.size() < rounds) {
    Subprocess holder(kHolder, quiet);
    std::string word;
    holder.Read(word);
    for (int i = 0; i < kHeldMessages; ++i) sender.Send(word, tensors);
    sender.Flush();
    holder.Read(word);
    const base::Time killed = base::Clock::now();
    holder.Signal(SIGKILL);
    while (sender.stats().at("arena_live_slots") != 0) {
      cli::ThrowIfStopRequested();
      if (base::Clock::now() - killed > kWaitTimeout)
        throw Timeout("a dead receiver's slots did not come back");
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    samples.push_back(base::Clock::now() - killed);
  }
  std::sort(samples.begin(), samples.end());
  return samples;
}

}  // namespace tensorferry::diagnostics::bench
