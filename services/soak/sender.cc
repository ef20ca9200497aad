#include <fmt/core.h>

#include <cmath>
#include <thread>

#include "base/random.h"
#include "soak/player.h"

namespace tensorferry::soak {
namespace {

using std::chrono::milliseconds;

constexpr std::uint64_t kMinBytes = 128;
constexpr std::uint64_t kWord = sizeof(std::uint64_t);

}  // namespace

Sender::Sender(Endpoint& endpoint, Board& board, std::size_t seat)
    : endpoint_(endpoint), board_(board), seat_(seat), random_(base::RandomId()) {}

std::size_t Sender::OtherSeat() {
  return (seat_ + 1 + random_() % (board_.players - 1)) % board_.players;
}

Target Sender::TargetAt(std::size_t seat) const {
  const std::uint64_t port = board_.seats[seat].port;
  return port != 0 ? fmt::format("tcp://127.0.0.1:{}", port) : PlayerName(seat);
}

// Most are small, and one in a thousand is as large as allowed.
Label Sender::NewLabel() {
  const auto most = static_cast<double>(board_.max_bytes);
  const double fraction =
      OneIn(1000) ? 1 : 0.9 * std::pow(std::uniform_real_distribution()(random_), 2);
  const auto bytes =
      static_cast<std::uint64_t>(std::llround(kMinBytes * std::pow(most / kMinBytes, fraction)));
  return {.seed = random_(), .words = bytes / kWord};
}

std::vector<TensorRef> Sender::Load(const Label& label) {
  if (source_.size() < label.words) source_.resize(label.words);
  Fill(label, source_.data());
  return Cut(label, source_.data());
}

void Sender::Rest() { source_ = std::vector<std::uint64_t>(); }

void Sender::Turn() {
  std::this_thread::sleep_for(milliseconds(random_() % 8));
  const std::size_t first = OtherSeat();
  const Target to = TargetAt(first);
  Label label = NewLabel();
  SendOptions options{.request_id = fmt::format("{:x}", random_()),
                      .meta = label.Encode(),
                      .timeout = milliseconds(300)};
  if (OneIn(20)) options.ttl = milliseconds(1 + random_() % 20);

  switch (random_() % 10) {
    case 0: {  // To several.
      std::vector<Target> all = {to};
      for (std::size_t seat = 0; seat < board_.players; ++seat) {
        if (seat != first && OneIn(2)) all.push_back(TargetAt(seat));
      }
      endpoint_.SendToAll(all, Load(label), options);
      break;
    }
    case 1: {  // Cancelled on its way, or soon after.
      options.blocking = false;
      const Delivery delivery = endpoint_.Send(to, Load(label), options);
      std::this_thread::sleep_for(std::chrono::microseconds(random_() % 2000));
      endpoint_.Cancel(options.request_id);
      ++board_.seats[seat_].cancels;
      delivery.WaitStaged(Duration::max());
      break;
    }
    case 2: {  // Born in the arena.
      const Buffer buffer =
          endpoint_.Empty({static_cast<std::int64_t>(label.words)}, kUInt64, options.timeout);
      Fill(label, static_cast<std::uint64_t*>(buffer.data()));
      endpoint_.Send(to, {buffer.Ref("x")}, options);
      break;
    }
    case 3: {  // By ticket.
      Label cover{.seed = random_(), .words = kMinBytes / kWord};
      cover.ticket = endpoint_.Put(
          Load(label),
          {.request_id = options.request_id, .meta = options.meta, .timeout = options.timeout});
      options.meta = cover.Encode();
      endpoint_.Send(to, Load(cover), options);
      break;
    }
    default:  // Numbered, so that its receiver can tell a silent gap. One that throws was not sent.
      label.serial = serials_[first] + 1;
      options.meta = label.Encode();
      endpoint_.Send(to, Load(label), options);
      ++serials_[first];
      break;
  }
}

}  // namespace tensorferry::soak
