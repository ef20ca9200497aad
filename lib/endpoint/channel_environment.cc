#include "endpoint/channel_environment.h"

#include <fmt/core.h>

#include <exception>
#include <utility>

#include "base/text.h"
#include "endpoint/tensors/stager.h"
#include "protocol/overtaking.h"

namespace tensorferry::internal {

void ChannelEnvironment::FindRoom(RoomRequest request) {
  const std::string queue =
      fmt::format("room {} {}", request.from, protocol::SizeRangeOf(request.size));
  task_queues_.Post(queue, [this, request = std::move(request)] {
    const base::Time deadline = base::After(request.since, state_.config.send_timeout);
    const auto require_wanted = [&] {
      const EventLoop::Lock lock(loop_);
      if (!request.is_wanted()) throw Cancelled("no longer wanted");
    };
    protocol::Region room;
    std::optional<Error> failure;
    try {
      require_wanted();
      room = RegionOf(request.on_heap ? staging_.ReserveOnHeap(request.size)
                                      : staging_.ReserveIncoming({.bytes = request.size,
                                                                  .deadline = deadline,
                                                                  .on_wait = require_wanted}));
    } catch (const std::exception& error) {
      failure = Exhausted(error.what());
    }
    const EventLoop::Lock lock(loop_);
    if (room.slot != nullptr) room.slot->use = {"received", request.request_id, request.from};
    if (room.slot != nullptr && request.on_heap) CountFallback("overtaking", 1);
    request.done(std::move(room), std::move(failure));
  });
}

void ChannelEnvironment::RunInBackground(const std::string& queue, std::function<void()> work,
                                         std::function<void()> then) {
  task_queues_.Post("channel " + queue,
                    [this, work = std::move(work), then = std::move(then)]() mutable {
                      std::exchange(work, nullptr)();
                      const EventLoop::Lock lock(loop_);
                      std::exchange(then, nullptr)();
                    });
}

void ChannelEnvironment::CountFallback(std::string_view reason, std::uint64_t count) {
  counters_.fallbacks[std::string(reason)] += count;
}

void ChannelEnvironment::OnMalformed(protocol::PeerId from, std::string_view why) {
  counters_.Count(ErrorCode::kCorrupt);
  if (!refusal_log_.Allow()) return;
  const PeerTable::Entry* entry = peers_.Find(from);
  base::Log(LogLevel::kWarning, "{} refused input from {}: {}", base::Quote(state_.self.name),
            entry != nullptr ? base::Quote(entry->peer.name) : "a stranger", why);
}

}  // namespace tensorferry::internal
