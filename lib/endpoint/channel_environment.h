#pragma once

#include "base/log.h"
#include "channel/environment.h"
#include "endpoint/endpoint_state.h"
#include "endpoint/peers/peer_table.h"
#include "endpoint/reporting/counters.h"
#include "endpoint/tensors/duplex_staging.h"
#include "io/task_queues.h"

namespace tensorferry::internal {

// Gives an endpoint's channels its threads, its memory and its counters.
class ChannelEnvironment final : public channel::Environment {
 public:
  ChannelEnvironment(const EndpointState& state, EventLoop& loop, io::TaskQueues& task_queues,
                     DuplexStaging& staging, const PeerTable& peers, Counters& counters)
      : state_(state),
        loop_(loop),
        task_queues_(task_queues),
        staging_(staging),
        peers_(peers),
        counters_(counters) {}

  void FindRoom(RoomRequest request) override;
  bool GivesRoomInOrder() const override { return staging_.gives_room_in_order(); }
  base::Time now() const override { return base::Clock::now(); }
  void RunInBackground(const std::string& queue, std::function<void()> work,
                       std::function<void()> then) override;
  void CountFallback(std::string_view reason, std::uint64_t count) override TF_LOCKED;
  void OnMalformed(protocol::PeerId from, std::string_view why) override TF_LOCKED;
  bool IsClosing() const override { return state_.phase >= Phase::kStopping; }

 private:
  const EndpointState& state_;
  EventLoop& loop_;
  io::TaskQueues& task_queues_;
  DuplexStaging& staging_;
  const PeerTable& peers_ TF_UNDER_LOCK;
  Counters& counters_;
  base::RateLimit refusal_log_{std::chrono::seconds(1)};
};

}  // namespace tensorferry::internal
