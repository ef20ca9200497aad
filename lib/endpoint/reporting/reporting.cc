#include "endpoint/reporting/reporting.h"

#include "base/log.h"
#include "device/transfer.h"
#include "memory/views/inheritable.h"

namespace tensorferry::internal {
namespace {

void AddMemory(const memory::Stats& stats, metrics::Snapshot& out) {
  out.arena_limit_bytes = stats.arena_limit_bytes;
  out.arena_mapped_bytes = stats.arena_mapped_bytes;
  out.arena_used_bytes = stats.arena_used_bytes;
  out.arena_largest_free_block_bytes = stats.arena_largest_free_block_bytes;
  out.arena_fragmentation_ratio = stats.arena_fragmentation_ratio;
  out.arena_segments = stats.arena_segments;
  out.arena_live_slots = stats.live_slots;
  out.oldest_slot_age_seconds = base::Seconds(stats.oldest_slot_age);
  out.pinned_bytes = stats.pinned_bytes_by_owner;
  out.pinned_limit_bytes = stats.pinned_limit_bytes;
  out.mlocked_bytes = stats.mlocked_bytes;
  out.cuda_registered_bytes = stats.cuda_registered_bytes;
  out.pin_failures_total = stats.pin_failures_by_reason;
  out.spills_total = stats.spills_by_reason;
  out.spilled_bytes_total = stats.spilled_bytes_total;
  out.spill_bytes = stats.spill_bytes;
  out.heap_bytes = stats.heap_bytes;
  out.retained_bytes = memory::Segment::RetainedBytes();
  out.fork_copy_bytes = memory::Inheritable::CopiedBytes();
  out.backpressure_seconds_total = base::Seconds(stats.waited);
}

void AddCounters(Counters& counters, metrics::Snapshot& out) TF_LOCKED {
  for (const Path path : kAllPaths) {
    const std::string label(ToString(path));
    out.sent_bytes_total[label] = counters.of(path).sent_bytes;
    out.received_bytes_total[label] = counters.of(path).received_bytes;
    out.transfer_seconds[label] = counters.of(path).transfers;
  }
  for (std::size_t code = 1; code < counters.errors.size(); ++code) {
    out.errors_total[std::string(ToString(static_cast<ErrorCode>(code)))] = counters.errors[code];
  }
  out.path_fallbacks_total = counters.fallbacks;
  out.backpressure_seconds_total += base::Seconds(counters.waited_for_credit);
}

void AddDeviceArena(const device::DeviceArena::Stats& stats, metrics::Snapshot& out) {
  out.device_arena_mapped_bytes = stats.mapped_bytes;
  out.device_arena_used_bytes = stats.used_bytes;
  out.arena_live_slots += stats.live_slots;
  out.path_fallbacks_total["gpu_arena_full"] = stats.times_full;
  out.path_fallbacks_total["gpu_arena_refused"] = stats.times_refused;
}

channel::Route WorkingPart(channel::Route route, protocol::PeerId peer) {
  std::erase_if(route.channels, [&](const channel::Channel* channel) {
    const std::string trouble = channel->Trouble(peer);
    if (!trouble.empty()) route.detail += (route.detail.empty() ? "" : "; ") + trouble;
    return !trouble.empty();
  });
  return route;
}

}  // namespace

std::vector<PeerStatus> ListPeers(const ReportContext& context) {
  const EventLoop::Lock lock(context.loop);
  std::vector<PeerStatus> peers;
  if (context.state.phase == Phase::kClosed) return peers;
  std::map<protocol::PeerId, std::uint64_t> held;
  context.channels.ForEachLoan(
      [&](protocol::PeerId peer, const protocol::Region& lent) { held[peer] += lent.size; });
  for (const auto& [id, entry] : context.peers.entries()) {
    const auto bytes = held.extract(id);
    const bool long_lost =
        !entry.up && !bytes && lock.now() - entry.changed > context.state.config.ttl;
    if (entry.up_since == 0 || long_lost) continue;
    const channel::Route route = WorkingPart(*context.channels.RouteTo(id), id);
    PeerStatus& status =
        peers.emplace_back(PeerStatus{.peer = entry.peer,
                                      .up = entry.up && !context.channels.HasHungUp(id),
                                      .reason = route.detail,
                                      .held_bytes = bytes ? bytes.mapped() : 0});
    if (const auto best = route.Best()) {
      status.path = best->path;
      status.channel = best->channel->traits().name;
    }
  }
  // A peer that has closed may still hold views.
  for (const auto& [id, bytes] : held) {
    const auto* departure =
        context.peers.FindDeparture([id = id](const Peer& peer) { return peer.instance == id; });
    peers.push_back(
        {.peer = departure != nullptr ? departure->peer : Peer{.name = "unknown", .instance = id},
         .held_bytes = bytes});
  }
  return peers;
}

metrics::Snapshot TakeSnapshot(const ReportContext& context) {
  metrics::Snapshot out{.endpoint = context.state.self.name, .group = context.state.self.group};
  AddMemory(context.staging.stats(), out);
  const device::Traffic& traffic = device::ProcessTraffic();
  out.device_bytes_total = {{"direct", traffic.direct_bytes}, {"bounce", traffic.bounced_bytes}};
  out.bounce_buffer_bytes = traffic.bounce_buffer_bytes;
  out.dropped_log_lines_total = base::DroppedLogLines();
  for (const PeerStatus& status : ListPeers(context)) {
    out.held_bytes[status.peer.name] += status.held_bytes;
    out.peer_up[status.peer.name] |= status.up ? 1 : 0;
    if (status.up && status.path) ++out.channel_peers[status.channel];
  }
  const EventLoop::Lock lock(context.loop);
  AddCounters(context.counters, out);
  if (context.device_arena.is_on()) AddDeviceArena(context.device_arena.stats(), out);
  for (const channel::Channel* channel : context.channels.own_route().channels)
    out.channel_received_bytes_total[std::string(channel->traits().name)] = channel->received_bytes;
  const protocol::Node& node = context.node;
  for (const auto& [name, advertisement] : node.context.self.channels)
    out.channel_peers.try_emplace(name);
  out.inbox_bytes = node.receive_queue.inbox().bytes();
  out.inbox_messages = node.receive_queue.inbox().messages();
  out.tickets = node.tickets.size();
  out.ticket_descriptor_bytes = node.tickets.descriptor_bytes();
  out.tracked_requests = node.requests.size();
  out.expired_total = node.coordinator.expired();
  out.cancelled_total = node.coordinator.cancelled();
  return out;
}

}  // namespace tensorferry::internal
