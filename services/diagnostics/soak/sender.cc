#include <fmt/core.h>

#include <cmath>
#include <thread>

#include "base/random.h"
#include "diagnostics/soak/traffic.h"

namespace tensorferry::diagnostics::soak {
namespace {

using std::chrono::milliseconds;

constexpr std::uint64_t kMinBytes = 128;
constexpr std::uint64_t kWord = sizeof(std::uint64_t);
constexpr std::size_t kMostUnstaged = 16;

}  // namespace

Sender::Sender(Endpoint& endpoint, SharedState& shared, std::size_t rank)
    : endpoint_(endpoint), shared_(shared), rank_(rank), random_(base::RandomId()) {}

std::size_t Sender::OtherRank() {
  return (rank_ + 1 + random_() % (shared_.process_count - 1)) % shared_.process_count;
}

Target Sender::TargetAt(std::size_t rank) const {
  if (!shared_.IsRemote(rank) && !shared_.IsRemote(rank_)) return ProcessName(rank);
  const std::uint64_t port = shared_.processes[rank].port;
  if (port == 0) throw Timeout("the player has not started");
  return LoopbackAddress(shared_.IsRemote(rank), shared_.processes[rank].host, port);
}

// Most are small, and one in a thousand is as large as allowed.
PatternSpec Sender::NewPattern() {
  const auto most = static_cast<double>(shared_.max_bytes);
  const double fraction =
      OneIn(1000) ? 1 : 0.9 * std::pow(std::uniform_real_distribution()(random_), 2);
  const auto bytes =
      static_cast<std::uint64_t>(std::llround(kMinBytes * std::pow(most / kMinBytes, fraction)));
  return {.seed = random_(), .words = bytes / kWord};
}

std::vector<TensorRef> Sender::MakeTensors(const PatternSpec& pattern) {
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): a vector would first be filled with zeros.
  const auto words = std::make_shared_for_overwrite<std::uint64_t[]>(pattern.words);
  Fill(pattern, words.get());
  std::vector<TensorRef> tensors = SplitIntoTensors(pattern, words.get());
  for (TensorRef& tensor : tensors) tensor.owner = words;
  return tensors;
}

// A send that throws has sent nothing, and uses up no serial.
void Sender::SendNumbered(const std::vector<std::size_t>& ranks, std::size_t stream,
                          TensorList tensors, SendOptions options) {
  ProcessState& own = shared_.processes[rank_];
  Numbering numbering{.rank = rank_, .started = own.started, .stream = stream};
  std::vector<Target> to;
  for (const std::size_t rank : ranks) {
    numbering.serials[rank] = serials_[rank][stream] + 1;
    to.push_back(TargetAt(rank));
  }
  options.request_id = StreamName(stream);
  options.key = numbering.Key();
  const Delivery delivery = endpoint_.SendToAll(to, tensors, options);
  for (const std::size_t rank : ranks)
    own.sent[rank][stream].Set(own.started, ++serials_[rank][stream]);
  if (!options.blocking) unstaged_.push_back(delivery);
}

void Sender::Pause(std::uint64_t pause) {
  if (paused_for_ == pause) return;
  unstaged_.clear();
  const PatternSpec pattern{.seed = random_(), .words = kMinBytes / kWord};
  for (std::size_t rank = 0; rank < shared_.process_count; ++rank) {
    for (std::size_t stream = 0; rank != rank_ && stream < kStreams; ++stream)
      SendNumbered({rank}, stream, MakeTensors(pattern), {.meta = pattern.Encode()});
  }
  paused_for_ = pause;
}

void Sender::Step() {
  std::this_thread::sleep_for(milliseconds(random_() % 8));
  std::erase_if(unstaged_, [](const Delivery& delivery) { return delivery.staged(); });
  if (unstaged_.size() >= kMostUnstaged) return;

  std::vector<std::size_t> ranks = {OtherRank()};
  if (OneIn(3)) {
    for (std::size_t rank = 0; rank < shared_.process_count; ++rank) {
      if (rank != rank_ && rank != ranks[0] && !OneIn(3)) ranks.push_back(rank);
    }
  }
  const std::size_t stream = random_() % kStreams;
  const PatternSpec pattern = NewPattern();
  SendOptions options{.meta = pattern.Encode(),
                      .timeout = milliseconds(OneIn(4) ? random_() % 5 : random_() % 300),
                      .blocking = !OneIn(3)};
  if (OneIn(20)) options.ttl = milliseconds(1 + random_() % 20);

  switch (random_() % 10) {
    case 0: {  // Cancelled on its way, or soon after. Only these may vanish.
      options.request_id = fmt::format("{:x}", random_());
      options.blocking = false;
      unstaged_.push_back(endpoint_.Send(TargetAt(ranks[0]), MakeTensors(pattern), options));
      std::this_thread::sleep_for(std::chrono::microseconds(random_() % 2000));
      endpoint_.Cancel(options.request_id);
      ++shared_.processes[rank_].cancels;
      return;
    }
    case 1: {  // Written directly into the arena.
      const Buffer buffer =
          endpoint_.Empty({static_cast<std::int64_t>(pattern.words)}, kUInt64, options.timeout);
      Fill(pattern, static_cast<std::uint64_t*>(buffer.data()));
      return SendNumbered(ranks, stream, {buffer.Ref("x")}, options);
    }
    case 2: {  // By ticket.
      PatternSpec carrier{.seed = random_(), .words = kMinBytes / kWord};
      carrier.ticket =
          endpoint_.Put(MakeTensors(pattern), {.meta = options.meta,
                                               .readers = static_cast<std::uint32_t>(ranks.size()),
                                               .timeout = options.timeout});
      options.meta = carrier.Encode();
      return SendNumbered(ranks, stream, MakeTensors(carrier), options);
    }
    default:
      return SendNumbered(ranks, stream, MakeTensors(pattern), options);
  }
}

}  // namespace tensorferry::diagnostics::soak
