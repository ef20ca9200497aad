#include "endpoint/peers/peer_log.h"

#include "base/log.h"
#include "base/text.h"

namespace tensorferry::internal {

void LogPeerChange(const EndpointState& own, const PeerTable::Entry& entry,
                   const channel::Route& route, protocol::PeerState state, std::string_view why) {
  const std::string self = base::Quote(own.self.name);
  const std::string peer = base::Quote(entry.peer.name);
  if (state == protocol::PeerState::kUp && entry.up_since == 0) {
    const auto best = route.Best();
    std::string way(best ? ToString(best->path) : "no path that both allow");
    if (best && best->channel->traits().name != way)
      way += fmt::format(" ({})", best->channel->traits().name);
    base::Log(!best || route.is_fault ? LogLevel::kWarning : LogLevel::kInfo,
              "{} reaches {} by {}{}{}", self, peer, way, route.detail.empty() ? "" : ": ",
              route.detail);
  } else if (state == protocol::PeerState::kUp) {
    base::Log(LogLevel::kInfo, "{} is back in touch with {}", self, peer);
  } else if (entry.up && own.phase < Phase::kStopping) {
    base::Log(why == protocol::kHasClosed ? LogLevel::kDebug : LogLevel::kWarning,
              "{} has lost {}, which {}", self, peer, why);
  }
}

}  // namespace tensorferry::internal
