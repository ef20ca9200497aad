#include <fmt/core.h>

#include "base/random.h"
#include "soak/player.h"

namespace tensorferry::soak {
namespace {

using std::chrono::milliseconds;

// Views are held, for some seconds, until the senders' arenas are full and fragmented.
constexpr std::uint64_t kMostHeldBytes = 512 * kMiB;
constexpr std::uint64_t kLongestHoldMs = 4000;

}  // namespace

Receiver::Receiver(Endpoint& endpoint, Seat& seat)
    : endpoint_(endpoint), seat_(seat), random_(base::RandomId()) {}

void Receiver::Verify(const Message& message, const char* when) {
  if (!IsIntact(message)) {
    throw Violation(fmt::format("wrong bytes {} in {} bytes from {} by {}", when, message.nbytes(),
                                message.sender().name, ToString(message.path())));
  }
  seat_.verified_bytes += message.nbytes();
}

void Receiver::CheckOrder(const Peer& sender, std::uint64_t serial) {
  Stream& stream = streams_[sender.name];
  if (stream.instance == sender.instance) {
    if (serial <= stream.serial) {
      throw Violation(
          fmt::format("message {} from {} came after {}", serial, sender.name, stream.serial));
    }
    const std::uint64_t missing = serial - stream.serial - 1;
    if (missing > unclaimed_gaps_) {
      throw Violation(fmt::format("a silent gap: message {} from {} came after {}", serial,
                                  sender.name, stream.serial));
    }
    unclaimed_gaps_ -= missing;
  }
  stream = {sender.instance, serial};
}

void Receiver::Take(const Message& message) {
  ++seat_.messages;
  Verify(message, "on arrival");
  if (random_() % 2 != 0) return;
  held_.push_back({message, base::Clock::now() + milliseconds(random_() % kLongestHoldMs)});
  held_bytes_ += message.nbytes();
}

void Receiver::Turn(bool resting) {
  const base::Time now = base::Clock::now();
  std::erase_if(held_, [&](const Held& held) {
    if (!resting && now < held.until && held_bytes_ <= kMostHeldBytes) return false;
    Verify(held.message, "after being held");
    held_bytes_ -= held.message.nbytes();
    return true;
  });

  std::optional<Message> message;
  try {
    message = endpoint_.TryRecv({.timeout = milliseconds(50)});
  } catch (const Error&) {
    ++seat_.gaps;
    ++unclaimed_gaps_;
    throw;
  }
  if (!message) return;
  const Label label = Label::Decode(message->meta());
  if (label.serial != 0) CheckOrder(message->sender(), label.serial);
  Take(*message);
  if (!label.ticket.empty()) Take(endpoint_.Get(label.ticket, {.timeout = milliseconds(300)}));
}

}  // namespace tensorferry::soak
