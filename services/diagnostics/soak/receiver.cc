#include <fmt/core.h>

#include <thread>

#include "base/random.h"
#include "diagnostics/soak/traffic.h"

namespace tensorferry::diagnostics::soak {
namespace {

using std::chrono::milliseconds;

// Views are held, for some seconds, until the senders' arenas are full and fragmented.
constexpr std::uint64_t kMostHeldBytes = 512 * kMiB;
constexpr std::uint64_t kLongestHoldMs = 4000;

}  // namespace

Receiver::Receiver(Endpoint& endpoint, SharedState& shared, std::size_t rank)
    : endpoint_(endpoint),
      state_(shared.processes.at(rank)),
      random_(base::RandomId()),
      checker_(shared, rank) {}

void Receiver::Verify(const Message& message, const char* when) {
  if (!IsIntact(message)) {
    throw Violation(fmt::format("wrong bytes {} in {} bytes from {} by {}", when, message.nbytes(),
                                message.sender().name, ToString(message.path())));
  }
  state_.verified_bytes += message.nbytes();
}

void Receiver::Take(const Message& message) {
  ++state_.messages;
  if (message.path() == Path::kRdma) ++state_.rdma_messages;
  Verify(message, "on arrival");
  if (random_() % 2 != 0) return;
  held_.push_back({message, base::Clock::now() + milliseconds(random_() % kLongestHoldMs)});
  held_bytes_ += message.nbytes();
}

void Receiver::Step(bool paused) {
  const base::Time now = base::Clock::now();
  std::erase_if(held_, [&](const Held& held) {
    if (!paused && now < held.until && held_bytes_ <= kMostHeldBytes) return false;
    Verify(held.message, "after being held");
    held_bytes_ -= held.message.nbytes();
    return true;
  });

  // A pause fills the inbox, so that sends time out.
  if (!paused && random_() % 200 == 0) std::this_thread::sleep_for(milliseconds(random_() % 500));
  RecvOptions options{.timeout = milliseconds(100)};
  if (random_() % 4 == 0) options = {.request_id = StreamName(random_() % kStreams)};

  std::optional<Message> message;
  try {
    message = endpoint_.TryRecv(options);
  } catch (const Error& gap) {
    if (const auto numbering = Numbering::FindIn(gap.what())) {
      ++state_.gaps;
      checker_.Note(*numbering);
    }
    throw;
  }
  if (!message) return;
  if (const auto numbering = Numbering::FindIn(message->key())) checker_.Note(*numbering);
  const PatternSpec pattern = PatternSpec::Decode(message->meta());
  Take(*message);
  if (!pattern.ticket.empty()) Take(endpoint_.Get(pattern.ticket, {.timeout = milliseconds(300)}));
}

}  // namespace tensorferry::diagnostics::soak
