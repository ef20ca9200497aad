#include "channel/shm/lender.h"

#include <sys/eventfd.h>

#include <utility>

#include "tensorferry/wire/v1/wire.pb.h"

namespace tensorferry::channel {
namespace {

// Descriptors in flight count against one limit for the whole user, which a stopped peer must not
// use up.
constexpr std::size_t kMaxUnacknowledged = 8;

constexpr int kPacketsPerTurn = 1024;

}  // namespace

Lender::Lender(io::Fd socket, PeerId self, io::Poller& poller, std::function<void()> on_ready,
               OnMalformed on_malformed)
    : socket_(std::move(socket), poller, std::move(on_ready)),
      on_malformed_(std::move(on_malformed)) {
  pb::Handoff packet;
  packet.set_lender_instance(self);
  socket_.Send(packet);
}

void Lender::OfferRings(transport::RingTransport& transport, PeerId borrower) {
  const io::Fd file = transport::RingPair::MakeFile();
  io::Fd wake = io::Fd::Open([] { return ::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); });
  auto rings = file && wake ? transport::RingPair::Map(file) : nullptr;
  const auto pass = [&](pb::Handoff::RingSignal signal, const io::Fd& fd) {
    pb::Handoff packet;
    packet.set_ring(signal);
    return socket_.Pass(packet, fd.get()) == HandoffSocket::Passed::kYes;
  };
  if (!rings || !pass(pb::Handoff::RING_SIGNAL_MEMORY, file) ||
      !pass(pb::Handoff::RING_SIGNAL_EVENTFD, wake)) {
    return;
  }
  ring_.emplace(transport, borrower, rings, std::move(wake), [this](std::string_view record) {
    pb::Handoff packet;
    Handle(packet.ParseFromArray(record.data(), static_cast<int>(record.size())) ? &packet
                                                                                 : nullptr);
  });
}

Loan Lender::Lend(const Region& payload, bool exclusive) {
  Loan loan{.exclusive = exclusive};
  for (const Region& run : payload.runs()) {
    const memory::Slot& slot = *run.slot;
    const auto gpu = slot.segment ? nullptr : device::DeviceSegment::Containing(run.data);
    const std::uint64_t segment = gpu ? gpu->description().id : slot.segment->id();
    if (gpu) gpu_answers_.try_emplace(segment);
    if (!passed_.contains(segment) &&
        to_pass_.try_emplace(segment, Passing{slot.segment, gpu}).second)
      PassSegments();
    loan.runs.push_back({segment, slot.offset + (run.data - slot.data), run.size});
    // A sent buffer belongs to its receiver, but a ticket's stays its owner's to read.
    if (slot.has_many_readers || (slot.use.kind == "ticket" && !slot.buffer.expired()))
      loan.exclusive = false;
  }
  loan.id = loans_.Lend(payload);
  return loan;
}

void Lender::PassSegments() {
  needs_retry_ = false;
  while (!to_pass_.empty() && unacknowledged_ < kMaxUnacknowledged) {
    const auto& [id, segment] = *to_pass_.begin();
    pb::Handoff packet;
    packet.mutable_segment()->set_id(id);
    io::Fd own_file;
    if (segment.gpu) {
      packet.mutable_segment()->set_gpu_uuid(segment.gpu->description().uuid);
      packet.mutable_segment()->set_size(segment.gpu->description().size);
    } else {
      packet.mutable_segment()->set_spill(segment.host->tier() == memory::Tier::kSpill);
      own_file = segment.host->OpenForPeer();
    }
    const int shared_file = segment.gpu ? segment.gpu->fd() : segment.host->fd();
    const auto passed = socket_.Pass(packet, own_file ? own_file.get() : shared_file);
    needs_retry_ = passed == HandoffSocket::Passed::kLater;
    if (passed != HandoffSocket::Passed::kYes) return;
    ++unacknowledged_;
    passed_.insert(id);
    to_pass_.erase(to_pass_.begin());
  }
}

std::optional<bool> Lender::HasMapped(std::uint64_t segment) const {
  const auto found = gpu_answers_.find(segment);
  return found != gpu_answers_.end() ? found->second : std::nullopt;
}

void Lender::Retire(std::uint64_t segment) {
  to_pass_.erase(segment);
  if (passed_.erase(segment) == 0) return;
  pb::Handoff packet;
  packet.set_retire_segment(segment);
  socket_.Send(packet);
}

void Lender::Recall() {
  if (loans_.empty()) return;
  pb::Handoff packet;
  packet.set_recall_through_loan(loans_.last_id());
  socket_.Send(packet);
}

void Lender::Handle(const pb::Handoff* packet) {
  if (packet != nullptr && packet->has_release()) {
    const auto& release = packet->release();
    if (!loans_.Release({release.first(), release.last()}) && !release.skipped())
      on_malformed_("it released what it does not hold");
  } else if (packet != nullptr && unacknowledged_ > 0 &&
             (packet->has_segment_taken() || packet->has_segment_refused())) {
    --unacknowledged_;
    const bool taken = packet->has_segment_taken();
    const auto asked =
        gpu_answers_.find(taken ? packet->segment_taken() : packet->segment_refused());
    if (asked != gpu_answers_.end()) asked->second = taken;
    has_refused_gpu_memory_ = has_refused_gpu_memory_ || !taken;
  } else if (packet != nullptr && packet->has_ring()) {
    if (ring_ && packet->ring() == pb::Handoff::RING_SIGNAL_REFUSED) ring_->StopFrames();
    if (ring_) ring_->Flush();
  } else {
    on_malformed_("a packet on its handoff socket is malformed");
  }
}

bool Lender::Pump() {
  socket_.Flush();
  for (int count = 1;; ++count) {
    pb::Handoff packet;
    io::Fd unexpected;
    const auto received = socket_.Receive(packet, unexpected);
    if (received == HandoffSocket::Received::kHangUp) return false;
    if (received == HandoffSocket::Received::kNothing) break;
    Handle(received == HandoffSocket::Received::kPacket ? &packet : nullptr);
    if (count == kPacketsPerTurn) {
      socket_.MarkReady();
      break;
    }
  }
  PassSegments();
  return true;
}

}  // namespace tensorferry::channel
