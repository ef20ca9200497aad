#include "channel/shm/ring_ends.h"

#include <sys/eventfd.h>

#include "protocol/scratch_frame.h"

namespace tensorferry::channel {

std::unique_ptr<RingWriter> RingWriter::Offer(HandoffSocket& socket) {
  const io::Fd file = transport::RingPair::MakeFile();
  io::Fd bell = io::Fd::Open([] { return ::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); });
  std::shared_ptr<transport::RingPair> rings =
      file && bell ? transport::RingPair::Map(file) : nullptr;
  const auto pass = [&](pb::Handoff::RingSignal signal, const io::Fd& fd) {
    pb::Handoff packet;
    packet.set_ring(signal);
    return socket.Pass(packet, fd.get()) == HandoffSocket::Passed::kYes;
  };
  if (!rings || !pass(pb::Handoff::RING_SIGNAL_MEMORY, file) ||
      !pass(pb::Handoff::RING_SIGNAL_BELL, bell))
    return nullptr;
  return std::make_unique<RingWriter>(std::move(rings), std::move(bell));
}

void RingWriter::Send(const pb::Frame& frame) {
  transport::AppendRecord(frame, backlog_);
  Flush();
}

void RingWriter::Flush() {
  if (backlog_.empty()) return;
  transport::Ring& ring = rings_->frames;
  const auto write = [&] {
    flushed_ += ring.Write(std::string_view(backlog_).substr(flushed_));
    return flushed_ == backlog_.size();
  };
  if (!write()) {
    ring.WaitForRoom();
    write();
  }
  if (ring.TakeReaderWait()) ::eventfd_write(bell_.get(), 1);
  if (flushed_ < backlog_.size() / 2) return;
  backlog_.erase(0, std::exchange(flushed_, 0));
  if (backlog_.empty() && backlog_.capacity() > kMiB) backlog_.shrink_to_fit();
}

bool RingWriter::ReadReleases(const std::function<void(const pb::Handoff*)>& take) {
  if (!releases_.Fill(rings_->releases)) return false;
  pb::Handoff packet;
  while (const auto record = releases_.Next()) {
    take(packet.ParseFromArray(record->data(), static_cast<int>(record->size())) ? &packet
                                                                                 : nullptr);
  }
  return true;
}

// The bell only wakes a thread, which then looks at every ring.
RingReader::RingReader(std::shared_ptr<transport::RingPair> rings, io::Fd bell, io::Poller& poller)
    : rings_(std::move(rings)), bell_(std::move(bell)), watch_(poller, bell_.get(), true, [] {}) {}

bool RingReader::ReadFrames(HandoffSocket& socket, const std::function<void(pb::Frame&)>& take) {
  if (!frames_.Fill(rings_->frames)) return false;
  if (rings_->frames.TakeWriterWait()) socket.Signal(pb::Handoff::RING_SIGNAL_LOOK);
  while (const auto record = frames_.Next()) {
    protocol::ScratchFrame frame;
    if (!frame->ParseFromArray(record->data(), static_cast<int>(record->size()))) return false;
    if (frame->epoch() == 0 || frame->body_case() == pb::Frame::kChunk) return false;
    take(*frame);
  }
  return true;
}

}  // namespace tensorferry::channel
