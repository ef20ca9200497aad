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

void AddCounters(Counters& counters, metrics::Snapshot& out) {
  for (const Path path : {Path::kShm, Path::kFile, Path::kInline}) {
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

}  // namespace

std::vector<PeerStatus> ListPeers(Engine& engine) {
  const EventLoop::Section section(engine.reactor());
  std::vector<PeerStatus> peers;
  if (engine.phase() == Engine::Phase::kClosed) return peers;
  const PeerTable& directory = engine.directory();
  for (const auto& [id, entry] : directory.entries()) {
    const channel::Lender* lender = engine.handoffs().LenderTo(id);
    const std::uint64_t held = lender != nullptr ? lender->loans().bytes() : 0;
    const bool long_lost =
        !entry.up && held == 0 && section.now() - entry.changed > engine.config().ttl;
    if (entry.up_since == 0 || long_lost) continue;
    peers.push_back(
        {entry.peer, engine.Usable(id) != nullptr, entry.route.best(), entry.route.detail, held});
  }
  // A peer that has closed may still hold views.
  for (const auto& [id, lender] : engine.handoffs().lenders()) {
    if (directory.Find(id) != nullptr || lender->loans().empty()) continue;
    const auto* departure =
        directory.FindDeparture([id = id](const Peer& peer) { return peer.instance == id; });
    peers.push_back(
        {.peer = departure != nullptr ? departure->peer : Peer{.name = "unknown", .instance = id},
         .held_bytes = lender->loans().bytes()});
  }
  return peers;
}

metrics::Snapshot TakeSnapshot(Engine& engine) {
  metrics::Snapshot out{.endpoint = engine.self().name, .group = engine.self().group};
  AddMemory(engine.staging().stats(), out);
  const device::Traffic& traffic = device::ProcessTraffic();
  out.device_bytes_total = {{"direct", traffic.direct_bytes}, {"bounce", traffic.bounced_bytes}};
  out.bounce_buffer_bytes = traffic.bounce_buffer_bytes;
  out.dropped_log_lines_total = base::DroppedLogLines();
  for (const PeerStatus& status : ListPeers(engine)) {
    out.held_bytes[status.peer.name] += status.held_bytes;
    out.peer_up[status.peer.name] |= status.up ? 1 : 0;
  }
  const EventLoop::Section section(engine.reactor());
  AddCounters(engine.counters(), out);
  const protocol::Node& node = engine.node();
  out.inbox_bytes = node.inbox().bytes();
  out.inbox_messages = node.inbox().messages();
  out.tickets = node.tickets().size();
  out.ticket_descriptor_bytes = node.tickets().descriptor_bytes();
  out.tracked_requests = node.tracked_requests();
  out.expired_total = node.counts().expired;
  out.cancelled_total = node.counts().cancelled;
  return out;
}

}  // namespace tensorferry::internal
