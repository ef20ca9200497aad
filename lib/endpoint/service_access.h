#pragma once

#include <cstdint>
#include <string>

#include "tensorferry/endpoint.h"

// What a pipeline's services need from their endpoint, beyond its public calls. Thread-safe.
namespace tensorferry::internal {

const Peer& SelfOf(const Endpoint& endpoint);

// From now on, messages from other nodes take at most half of the arena, or one message. For an
// endpoint that must send before it can let go of what it has received.
void KeepRoomForSends(const Endpoint& endpoint);

enum class Reachability : std::uint8_t {
  kConnected,
  kCutOff,  // Up, but with no connection, as just after its process has died.
  kLost,
  kUnknown,
};
Reachability ReachabilityOf(const Endpoint& endpoint, std::uint64_t instance);

bool IsCancelled(const Endpoint& endpoint, const std::string& request_id);

// A non-blocking send of meta alone, which leaves its receiver no gap if it cannot go. For messages
// that are repeated, or whose sender deals with the failure. It follows the earlier messages of
// `request_id`, which may be empty.
Delivery SendNotice(const Endpoint& endpoint, const Target& to, std::string request_id,
                    std::string meta, Duration timeout);

// The same message with other meta.
Message WithMeta(const Message& message, std::string meta);

}  // namespace tensorferry::internal
