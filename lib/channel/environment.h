#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "channel/channel.h"

namespace tensorferry::channel {

// What a ChannelSet needs besides the protocol: threads, memory and counters. The endpoint gives
// real ones, and the simulation its own.
class Environment {
 public:
  struct RoomRequest {
    PeerId from = 0;
    std::uint64_t size = 0;
    std::string request_id;
    base::Time since;      // Its wait is timed from here.
    bool on_heap = false;  // It takes the heap or nothing, and does not wait.
    // These two are called later, under the lock. A wait for room ends once it is not wanted.
    std::function<bool()> is_wanted;
    std::function<void(Region room, std::optional<Error> failure)> done;
  };

  virtual ~Environment() = default;

  // Reserves room for a payload that is to be fetched. Requests of different peers or ranges of
  // sizes do not wait for each other.
  virtual void FindRoom(RoomRequest request) = 0;
  // Whether the arena may be the only place for a large payload.
  virtual bool GivesRoomInOrder() const = 0;
  // These are as in Host.
  virtual base::Time now() const = 0;
  virtual void RunInBackground(const std::string& queue, std::function<void()> work,
                               std::function<void()> then) = 0;
  virtual void CountFallback(std::string_view reason, std::uint64_t count) = 0;
  virtual void OnMalformed(PeerId from, std::string_view why) = 0;
  // A closing endpoint reuses no memory, so its peers may still open what is on its way.
  virtual bool IsClosing() const = 0;
};

}  // namespace tensorferry::channel
