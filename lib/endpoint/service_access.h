#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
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

// The peers that are up, each with a number that changes whenever it has been lost and has
// returned.
std::map<std::uint64_t, std::uint64_t> UpPeers(const Endpoint& endpoint);

bool IsCancelled(const Endpoint& endpoint, const std::string& request_id);

// Endpoint::TryRecv. Before it throws Corrupt, it gives `damaged` that message's request id.
std::optional<Message> TryRecv(const Endpoint& endpoint, Duration timeout,
                               std::optional<std::string>& damaged);

// A non-blocking send that leaves its receiver no gap if it cannot go. For messages that are
// numbered or repeated, or whose sender deals with the failure. It follows the earlier messages of
// `request_id`, which may be empty. It never waits: where too many sends are queued, it throws,
// unless it has only a little meta.
Delivery SendWithoutGap(const Endpoint& endpoint, const Target& to, TensorList tensors,
                        std::string request_id, std::string meta, Duration timeout);

// Keeps `lease` until the buffer's memory is free, which may be long after it has been sent. The
// lease may be destroyed under the endpoint's lock.
void KeepUntilFreed(const Buffer& buffer, std::shared_ptr<void> lease);

// What `tensorferry top` shows of a worker.
struct StageActivity {
  std::string stage;
  std::uint32_t queued = 0;
  std::uint32_t running = 0;
  std::uint32_t paused = 0;
  std::uint32_t stuck = 0;
  Duration longest_call{0};
};
void ReportActivity(const Endpoint& endpoint, StageActivity activity);

// The same message with other meta, as one that `stage` has emitted.
Message FromStage(const Message& message, std::string stage, std::string meta);
// One message with the tensors of all of them, which are not copied. Throws InvalidArgument if a
// name comes twice, or two have different meta.
Message Join(const std::vector<Message>& messages);

}  // namespace tensorferry::internal
