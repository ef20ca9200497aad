// Buffers of any size, many receivers, and small messages beside a large one.

#include <zmq.hpp>

#include <cerrno>
#include <cstring>
#include <future>
#include <set>
#include <thread>

#include "base/random.h"
#include "diagnostics/bench/comparison.h"
#include "diagnostics/bench/contender.h"
#include "diagnostics/common/helpers.h"

namespace tensorferry::diagnostics::bench {
namespace {

constexpr std::int64_t kSmallBytes = 128;
constexpr std::uint64_t kSmallSamples = 50;  // In a round.

void RequireSame(const Tensor& tensor, const TensorRef& source) {
  if (std::memcmp(tensor.data(), source.data, tensor.nbytes()) != 0)
    throw Corrupt("the bytes differ");
}

// Calls zmq_msg_send or zmq_msg_recv, again if a signal interrupts it.
bool Pass(decltype(::zmq_msg_send)& call, zmq::socket_t& socket, zmq::message_t& frame) {
  while (call(frame.handle(), socket.handle(), 0) < 0) {
    if (errno != EINTR) return false;
  }
  return true;
}

// A thread that answers small messages, by plain ZeroMQ or by an endpoint.
class Mirrors {
 public:
  explicit Mirrors(const Config& config) : endpoint_({}, config) {
    const std::string address = "ipc://@tensorferry-bench-" + std::to_string(base::RandomId());
    far_.bind(address);
    near_.connect(address);
    plain_ = std::jthread([this] {
      for (zmq::message_t frame; Pass(::zmq_msg_recv, far_, frame) && !frame.empty();)
        Pass(::zmq_msg_send, far_, frame);
    });
    ours_ = std::jthread([this] {
      for (Message message = endpoint_.Recv(); message.size() > 0; message = endpoint_.Recv())
        endpoint_.Send(message.sender(), {message.at(0).Ref()});
    });
  }
  ~Mirrors() {
    zmq::message_t last;
    Pass(::zmq_msg_send, near_, last);
    endpoint_.Send(endpoint_.name(), {});
  }
  Mirrors(const Mirrors&) = delete;
  Mirrors& operator=(const Mirrors&) = delete;

  Duration PlainTrip() {
    return Time([this] {
      zmq::message_t frame(small_.data, kSmallBytes);
      if (!Pass(::zmq_msg_send, near_, frame) || !Pass(::zmq_msg_recv, near_, frame))
        throw Timeout("no answer over plain ZeroMQ");
    });
  }

  Duration TripFrom(Endpoint& sender) {
    return Time([&] {
      sender.Send(endpoint_.name(), {small_});
      RequireSame(sender.Recv({.timeout = kWaitTimeout}).at(0), small_);
    });
  }

 private:
  const TensorRef small_ = RandomTensors(1, {kSmallBytes / 2}, 1).at(0);
  zmq::context_t near_context_;
  zmq::context_t far_context_;
  zmq::socket_t near_{near_context_, zmq::socket_type::dealer};
  zmq::socket_t far_{far_context_, zmq::socket_type::dealer};
  Endpoint endpoint_;
  std::jthread plain_;
  std::jthread ours_;
};

// Filling it is the caller's work, and only its ends are written here.
Duration SendBuffer(Endpoint& sender, Endpoint& receiver, std::uint64_t bytes) {
  const std::uint64_t mark = base::RandomId();
  std::optional<Message> message;
  const Duration time = Time([&] {
    const Buffer buffer = sender.Empty({static_cast<std::int64_t>(bytes)}, kUInt8);
    std::memcpy(buffer.bytes().last(sizeof mark).data(), &mark, sizeof mark);
    sender.Send(receiver.name(), {buffer.Ref("x")});
    message = receiver.Recv({.timeout = kWaitTimeout});
  });
  if (std::memcmp(message->at(0).bytes().last(sizeof mark).data(), &mark, sizeof mark) != 0)
    throw Corrupt("the bytes differ");
  message.reset();
  AwaitReleases(sender);
  return time;
}

Duration FanOut(Endpoint& sender, std::span<Endpoint> receivers, const TensorRef& source) {
  std::vector<Target> names;
  for (const Endpoint& receiver : receivers) names.emplace_back(receiver.name());
  std::vector<Message> messages;
  const Duration time = Time([&] {
    sender.SendToAll(names, {source});
    for (Endpoint& receiver : receivers)
      messages.push_back(receiver.Recv({.timeout = kWaitTimeout}));
  });
  for (const Message& message : messages) RequireSame(message.at(0), source);
  messages.clear();
  AwaitReleases(sender);
  return time;
}

}  // namespace

Comparisons CompareLoads(std::uint64_t bytes, std::uint64_t rounds, const Config& config) {
  Endpoint sender({}, config);
  std::vector<Endpoint> receivers;
  while (receivers.size() < 8) receivers.emplace_back("", config);
  Mirrors mirrors(config);
  const Comparison::Way plain = {"zeromq round trip", [&] { return mirrors.PlainTrip(); }};
  const Comparison::Way ours = {"tensorferry round trip", [&] { return mirrors.TripFrom(sender); }};
  Comparisons results{"endpoints of one process"};

  for (const std::uint64_t size : std::set{kMiB, bytes}) {
    results.jobs.push_back(Comparison{
        "empty and send " + std::to_string(size / kMiB) + " MiB",
        size,
        {plain, {"empty, send, receive", [&] {
                   return SendBuffer(sender, receivers[0], size);
                 }}}}.Measure(rounds * 5));
  }

  const std::uint64_t fanned = std::min(bytes, 64 * kMiB);
  const TensorRef large = RandomTensors(1, {static_cast<std::int64_t>(bytes / 2)}, 1).at(0);
  TensorRef part = large;
  part.shape = {static_cast<std::int64_t>(fanned / 2)};
  results.jobs.push_back(Comparison{
      "one message",
      fanned,
      {{"to 1", [&] { return FanOut(sender, std::span(receivers).first(1), part); }},
       {"to 8", [&] {
          return FanOut(sender, receivers, part);
        }}}}.Measure(rounds));

  results.jobs.push_back(
      Comparison{"small, idle", kSmallBytes, {plain, ours}}.Measure(rounds * kSmallSamples));
  const auto send_large = [&] {
    sender.Send(receivers[0].name(), {large});
    receivers[0].Recv({.timeout = kWaitTimeout});
  };
  send_large();  // Grows the arena.
  std::packaged_task<void(std::stop_token)> keep_sending([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) send_large();
  });
  std::future<void> outcome = keep_sending.get_future();
  std::jthread load(std::move(keep_sending));
  results.jobs.push_back(Comparison{"small, beside large ones", kSmallBytes, {plain, ours}}.Measure(
      rounds * kSmallSamples));
  load.request_stop();
  outcome.get();
  return results;
}

}  // namespace tensorferry::diagnostics::bench
