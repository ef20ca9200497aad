#include "metrics/catalog.h"

#include <array>

namespace tensorferry::metrics {
namespace {

constexpr std::array kCatalog = {
    Metric{"arena_limit_bytes", &Snapshot::arena_limit_bytes, "",
           "The most that the arena may grow to."},
    Metric{"arena_mapped_bytes", &Snapshot::arena_mapped_bytes, "",
           "The size of the arena's segments together."},
    Metric{"arena_used_bytes", &Snapshot::arena_used_bytes, "", "Arena bytes that hold messages."},
    Metric{"arena_largest_free_block_bytes", &Snapshot::arena_largest_free_block_bytes, "",
           "The largest message that fits the arena without growth."},
    Metric{
        "arena_fragmentation_ratio", &Snapshot::arena_fragmentation_ratio, "",
        "1 - largest free block / min(free bytes, largest segment), and 0 when nothing is free."},
    Metric{"arena_segments", &Snapshot::arena_segments, "", "Segments in the arena."},
    Metric{"arena_live_slots", &Snapshot::arena_live_slots, "",
           "Slots not yet freed, on every tier: arena, spill, heap and GPU."},
    Metric{"oldest_slot_age_seconds", &Snapshot::oldest_slot_age_seconds, "",
           "The age of the oldest live slot."},

    Metric{"pinned_bytes", &Snapshot::pinned_bytes, "owner",
           "Bytes that the process has locked or registered, counted once."},
    Metric{"pinned_limit_bytes", &Snapshot::pinned_limit_bytes, "",
           "The process's budget for pinning segments."},
    Metric{"mlocked_bytes", &Snapshot::mlocked_bytes, "",
           "Bytes that the process has locked with mlock."},
    Metric{"cuda_registered_bytes", &Snapshot::cuda_registered_bytes, "",
           "Bytes that the process has registered with CUDA."},
    Metric{"pin_failures_total", &Snapshot::pin_failures_total, "reason",
           "Refusals to lock or register memory, in the whole process."},
    Metric{
        "device_bytes_total", &Snapshot::device_bytes_total, "via",
        "Bytes that the process has copied to and from GPUs, directly or through bounce buffers."},
    Metric{"bounce_buffer_bytes", &Snapshot::bounce_buffer_bytes, "",
           "Bytes of the process's pinned bounce buffers, which pinned_bytes leaves out."},
    Metric{"device_arena_mapped_bytes", &Snapshot::device_arena_mapped_bytes, "",
           "GPU memory that the device arena has taken, on all GPUs."},
    Metric{"device_arena_used_bytes", &Snapshot::device_arena_used_bytes, "",
           "Bytes of the device arena in live slots."},

    Metric{"spills_total", &Snapshot::spills_total, "reason",
           "Messages staged outside the arena because it had no room."},
    Metric{"spilled_bytes_total", &Snapshot::spilled_bytes_total, "",
           "Bytes of the messages that spilled."},
    Metric{"spill_bytes", &Snapshot::spill_bytes, "", "Bytes staged in spill_dir now."},
    Metric{"heap_bytes", &Snapshot::heap_bytes, "", "Bytes staged on the heap now."},
    Metric{"retained_bytes", &Snapshot::retained_bytes, "",
           "Segment bytes that the process's views keep after their sender or receiver has gone."},
    Metric{"fork_copy_bytes", &Snapshot::fork_copy_bytes, "",
           "Bytes of views that the process has copied for its forked children."},

    Metric{"sent_bytes_total", &Snapshot::sent_bytes_total, "path", "Tensor bytes sent."},
    Metric{"received_bytes_total", &Snapshot::received_bytes_total, "path",
           "Tensor bytes received."},
    Metric{"channel_received_bytes_total", &Snapshot::channel_received_bytes_total, "channel",
           "Payload bytes received, by the channel that brought them."},
    Metric{"transfer_seconds", &Snapshot::transfer_seconds, "path",
           "Time at the sender, from the send call to the receiver's acknowledgement."},
    Metric{"path_fallbacks_total", &Snapshot::path_fallbacks_total, "reason",
           "Times that the path to a peer was not shm, or that a channel gave way to the next."},

    Metric{"inbox_bytes", &Snapshot::inbox_bytes, "", "Bytes waiting to be received."},
    Metric{"inbox_messages", &Snapshot::inbox_messages, "", "Messages waiting to be received."},
    Metric{"tickets", &Snapshot::tickets, "", "Live tickets."},
    Metric{"ticket_descriptor_bytes", &Snapshot::ticket_descriptor_bytes, "",
           "Bytes of descriptors and meta that live tickets hold."},
    Metric{
        "tracked_requests", &Snapshot::tracked_requests, "",
        "Entries in the tables of cancelled requests and of the peers that requests have touched."},
    Metric{"held_bytes", &Snapshot::held_bytes, "peer",
           "Bytes of this endpoint that a peer has yet to release."},
    Metric{"peer_up", &Snapshot::peer_up, "peer", "1 while a peer is connected, and otherwise 0."},
    Metric{"channel_peers", &Snapshot::channel_peers, "channel",
           "Connected peers whose large messages take this channel."},
    Metric{"backpressure_seconds_total", &Snapshot::backpressure_seconds_total, "",
           "Time that sends have waited for credit or room."},
    Metric{"expired_total", &Snapshot::expired_total, "",
           "Messages and tickets that reached their TTL."},
    Metric{"cancelled_total", &Snapshot::cancelled_total, "",
           "Messages and tickets dropped because their request was cancelled."},
    Metric{"errors_total", &Snapshot::errors_total, "code", "Errors, by their code."},
    Metric{"dropped_log_lines_total", &Snapshot::dropped_log_lines_total, "",
           "Log lines that the process has dropped because their reader did not keep up."},
};

}  // namespace

std::span<const Metric> Catalog() { return kCatalog; }

Type TypeOf(const Metric& metric) {
  if (std::holds_alternative<Histograms Snapshot::*>(metric.field)) return Type::kHistogram;
  return metric.name.ends_with("_total") ? Type::kCounter : Type::kGauge;
}

}  // namespace tensorferry::metrics
