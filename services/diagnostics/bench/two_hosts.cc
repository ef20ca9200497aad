#include "diagnostics/bench/two_hosts.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <future>
#include <map>
#include <thread>

#include "base/text.h"
#include "cli/command.h"
#include "cli/stop.h"
#include "cli/terminal.h"
#include "diagnostics/common/helpers.h"

namespace tensorferry::diagnostics::bench {
namespace {

// A call's key says what the server does with it. Its answer has the same request.
constexpr const char* kEcho = "echo";
constexpr const char* kKeep = "keep";      // Keeps it, and answers with nothing.
constexpr const char* kReturn = "return";  // Answers with what it has kept.
constexpr const char* kDrop = "drop";      // No answer.

constexpr std::int64_t kTokenBytes = 128;
constexpr std::uint64_t kTokensInRound = 100;
constexpr int kWarmUpTensors = 6;  // These grow both arenas.
// Tokens come one at a time, and find the threads asleep.
constexpr Duration kTimeBetweenTokens = std::chrono::milliseconds(1);
constexpr Duration kStopCheckInterval = std::chrono::milliseconds(100);
constexpr Duration kTimeToConnect = std::chrono::seconds(5);
// A slow link is no failure, and a dead peer is noticed without this.
constexpr Duration kLongestCall = std::chrono::hours(1);

void Answer(Endpoint& endpoint, const Message& call, std::map<std::uint64_t, Message>& kept) {
  const std::uint64_t caller = call.sender().instance;
  std::vector<TensorRef> tensors;
  if (call.key() == kDrop) return;
  if (call.key() == kKeep) {
    kept.insert_or_assign(caller, call);
  } else if (call.key() == kEcho) {
    tensors = {call.at(0).Ref()};
  } else if (const auto found = kept.extract(caller)) {
    tensors = {found.mapped().at(0).Ref()};
  }
  endpoint.Send(call.sender(), tensors, {.request_id = call.request_id()})
      .OnDone([](const std::optional<Error>&) {});
}

class Caller {
 public:
  Caller(std::string address, std::uint64_t bytes, const Config& config)
      : endpoint_({}, config),
        address_(std::move(address)),
        large_(RandomTensors(1, {static_cast<std::int64_t>(bytes / 2)}, 1).at(0)) {}

  void Connect() try {
    endpoint_.Send(address_, {}, {.key = kDrop, .timeout = kTimeToConnect}).Wait(kTimeToConnect);
  } catch (const Timeout& error) {
    throw Timeout(
        fmt::format("no `bench --serve` answers at {}. Give the port of its --listen, and keys "
                    "that it allows: {}",
                    base::Quote(address_), error.what()));
  }

  Duration RoundTrip() {
    return Time([&] {
      endpoint_.Send(address_, {small_}, {.request_id = "small", .key = kEcho});
      RequireSame(Await("small"), small_);
    });
  }

  Duration There() {
    return Time([&] {
      SendLarge(kKeep, true);
      Await("large");
    });
  }

  Duration Back() {
    std::optional<Message> message;
    const Duration time = Time([&] {
      endpoint_.Send(address_, {}, {.request_id = "large", .key = kReturn});
      message = Await("large");
    });
    RequireSame(*message, large_);
    return time;
  }

  Duration RoundTripBehindLarge(bool blocking) {
    SendLarge(kKeep, blocking);
    const Duration time = RoundTrip();
    Await("large");
    return time;
  }

  // Two are under way at a time, so the link never rests.
  void SendLargeWhile(const std::function<bool()>& more) {
    Delivery last = SendLarge(kDrop, false);
    while (more()) Await(std::exchange(last, SendLarge(kDrop, false)));
    Await(last);
  }

  std::string DescribeLink() const {
    const PeerStatus peer = endpoint_.peers().at(0);
    return fmt::format("the channel {} to {} ({})", peer.channel, base::Quote(address_),
                       base::Printable(peer.reason.empty() ? "the same node" : peer.reason));
  }

 private:
  static void RequireSame(const Message& message, const TensorRef& sent) {
    const std::uint64_t size = ByteSize(sent.dtype, sent.shape);
    if (message.size() != 1 || message.at(0).nbytes() != size ||
        std::memcmp(message.at(0).data(), sent.data, size) != 0) {
      throw Corrupt("the bytes that came back differ");
    }
  }

  Delivery SendLarge(const char* key, bool blocking) {
    return endpoint_.Send(address_, {large_},
                          {.request_id = "large", .key = key, .blocking = blocking});
  }

  Message Await(const char* request) {
    const RecvOptions options{
        .request_id = request, .sender = address_, .timeout = kStopCheckInterval};
    for (const base::Time start = base::Clock::now(); base::Clock::now() - start < kLongestCall;) {
      if (std::optional<Message> message = endpoint_.TryRecv(options)) return std::move(*message);
      cli::ThrowIfStopRequested();
      RequireNoFailure();
    }
    throw Timeout(fmt::format("{} has not answered", base::Quote(address_)));
  }

  static void Await(const Delivery& delivery) {
    while (!cli::StopRequested()) {
      try {
        return delivery.Wait(kStopCheckInterval);
      } catch (const Timeout&) {
        if (delivery.done()) return delivery.Wait();
      }
    }
    throw cli::Stopped();
  }

  void RequireNoFailure() try { endpoint_.Flush(Duration::zero()); } catch (const Timeout&) {
    // Sends are still under way.
  }

  Endpoint endpoint_;
  const std::string address_;
  const TensorRef small_ = RandomTensors(1, {kTokenBytes / 2}, 2).at(0);
  const TensorRef large_;
};

}  // namespace

void ServeLink(const Config& config) {
  if (config.listen.empty()) throw cli::UsageError("--serve needs --listen tcp://HOST:PORT");
  Endpoint endpoint({}, config);
  cli::Print("Serving. On the other host, run: tensorferry bench --call '{}'", endpoint.address());
  std::map<std::uint64_t, Message> kept;  // By caller.
  while (!cli::StopRequested()) {
    try {
      if (const auto call = endpoint.TryRecv({.timeout = kStopCheckInterval})) {
        Answer(endpoint, *call, kept);
        continue;
      }
      const std::vector<PeerStatus> peers = endpoint.peers();
      std::erase_if(kept, [&](const auto& entry) {
        return std::ranges::none_of(peers, [&](const PeerStatus& status) {
          return status.up && status.peer.instance == entry.first;
        });
      });
    } catch (const Error& error) {
      cli::Complain("{}", error.what());
    }
  }
}

Comparisons CompareOverLink(const std::string& address, std::uint64_t bytes, std::uint64_t rounds,
                            const Config& config) {
  if (address.find("://") == std::string::npos)
    throw cli::UsageError("--call takes tcp://HOST:PORT, not " + base::Quote(address));
  Caller caller(address, bytes, config);
  caller.Connect();
  Comparisons results;
  results.jobs.push_back(Comparison{
      "one tensor",
      bytes,
      {{"there", [&] { return caller.There(); }}, {"back", [&] { return caller.Back(); }}}}
                             .Measure(rounds));
  const Comparison::Way large = results.jobs[0].ways[0];

  Comparison behind{
      "a round trip behind that tensor",
      kTokenBytes,
      {{"after a blocking send", [&] { return caller.RoundTripBehindLarge(true); }},
       {"after a non-blocking send", [&] { return caller.RoundTripBehindLarge(false); }}}};
  behind.Measure(rounds).ways.insert(behind.ways.begin(),
                                     {"the tensor", {}, large.median, large.p99});
  results.jobs.push_back(std::move(behind));

  const auto measure_tokens = [&](const char* name) {
    const auto token = [&] {
      std::this_thread::sleep_for(kTimeBetweenTokens);
      return caller.RoundTrip();
    };
    return Comparison{.ways = {{name, token}}}.Measure(rounds * kTokensInRound).ways[0];
  };
  Comparison beside{"round trips", kTokenBytes, {measure_tokens("idle")}};
  std::atomic<int> sent = 0;
  std::packaged_task<void(std::stop_token)> keep_sending([&](const std::stop_token& stop) {
    caller.SendLargeWhile([&] {
      ++sent;
      return !stop.stop_requested();
    });
  });
  std::future<void> outcome = keep_sending.get_future();
  std::jthread load(std::move(keep_sending));
  while (sent < kWarmUpTensors && outcome.wait_for(kStopCheckInterval) != std::future_status::ready)
    caller.RoundTrip();
  beside.ways.push_back(measure_tokens("beside such tensors"));
  load.request_stop();
  outcome.get();
  results.jobs.push_back(std::move(beside));
  results.subject = caller.DescribeLink();
  return results;
}

}  // namespace tensorferry::diagnostics::bench
