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
constexpr std::size_t kMostUnstaged = 16;

}  // namespace

Sender::Sender(Endpoint& endpoint, Board& board, std::size_t seat)
    : endpoint_(endpoint), board_(board), seat_(seat), random_(base::RandomId()) {}

std::size_t Sender::OtherSeat() {
  return (seat_ + 1 + random_() % (board_.players - 1)) % board_.players;
}

Target Sender::TargetAt(std::size_t seat) const {
  if (seat + 1 != board_.players) return PlayerName(seat);
  const std::uint64_t port = board_.seats[seat].port;
  if (port == 0) throw Timeout("the player on TCP has not started");
  return fmt::format("tcp://127.0.0.1:{}", port);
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
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): a vector would first be filled with zeros.
  const auto words = std::make_shared_for_overwrite<std::uint64_t[]>(label.words);
  Fill(label, words.get());
  std::vector<TensorRef> tensors = Cut(label, words.get());
  for (TensorRef& tensor : tensors) tensor.owner = words;
  return tensors;
}

// A send that throws has sent nothing, and uses up no serial.
void Sender::SendNumbered(const std::vector<std::size_t>& seats, std::size_t stream,
                          TensorList tensors, SendOptions options) {
  Seat& own = board_.seats[seat_];
  Numbering numbering{.seat = seat_, .born = own.born, .stream = stream};
  std::vector<Target> to;
  for (const std::size_t seat : seats) {
    numbering.serials[seat] = serials_[seat][stream] + 1;
    to.push_back(TargetAt(seat));
  }
  options.request_id = StreamName(stream);
  options.key = numbering.Key();
  const Delivery delivery = endpoint_.SendToAll(to, tensors, options);
  for (const std::size_t seat : seats)
    own.sent[seat][stream].Set(own.born, ++serials_[seat][stream]);
  if (!options.blocking) unstaged_.push_back(delivery);
}

void Sender::Rest(std::uint64_t rest) {
  if (rested_for_ == rest) return;
  unstaged_.clear();
  const Label label{.seed = random_(), .words = kMinBytes / kWord};
  for (std::size_t seat = 0; seat < board_.players; ++seat) {
    for (std::size_t stream = 0; seat != seat_ && stream < kStreams; ++stream)
      SendNumbered({seat}, stream, Load(label), {.meta = label.Encode()});
  }
  rested_for_ = rest;
}

void Sender::Turn() {
  std::this_thread::sleep_for(milliseconds(random_() % 8));
  std::erase_if(unstaged_, [](const Delivery& delivery) { return delivery.staged(); });
  if (unstaged_.size() >= kMostUnstaged) return;

  std::vector<std::size_t> seats = {OtherSeat()};
  if (OneIn(3)) {
    for (std::size_t seat = 0; seat < board_.players; ++seat) {
      if (seat != seat_ && seat != seats[0] && !OneIn(3)) seats.push_back(seat);
    }
  }
  const std::size_t stream = random_() % kStreams;
  const Label label = NewLabel();
  SendOptions options{.meta = label.Encode(),
                      .timeout = milliseconds(OneIn(4) ? random_() % 5 : random_() % 300),
                      .blocking = !OneIn(3)};
  if (OneIn(20)) options.ttl = milliseconds(1 + random_() % 20);

  switch (random_() % 10) {
    case 0: {  // Cancelled on its way, or soon after. Only these may vanish.
      options.request_id = fmt::format("{:x}", random_());
      options.blocking = false;
      unstaged_.push_back(endpoint_.Send(TargetAt(seats[0]), Load(label), options));
      std::this_thread::sleep_for(std::chrono::microseconds(random_() % 2000));
      endpoint_.Cancel(options.request_id);
      ++board_.seats[seat_].cancels;
      return;
    }
    case 1: {  // Born in the arena.
      const Buffer buffer =
          endpoint_.Empty({static_cast<std::int64_t>(label.words)}, kUInt64, options.timeout);
      Fill(label, static_cast<std::uint64_t*>(buffer.data()));
      return SendNumbered(seats, stream, {buffer.Ref("x")}, options);
    }
    case 2: {  // By ticket.
      Label cover{.seed = random_(), .words = kMinBytes / kWord};
      cover.ticket =
          endpoint_.Put(Load(label), {.meta = options.meta,
                                      .readers = static_cast<std::uint32_t>(seats.size()),
                                      .timeout = options.timeout});
      options.meta = cover.Encode();
      return SendNumbered(seats, stream, Load(cover), options);
    }
    default:
      return SendNumbered(seats, stream, Load(label), options);
  }
}

}  // namespace tensorferry::soak
