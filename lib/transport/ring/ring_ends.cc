#include "transport/ring/ring_ends.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <utility>

#include "protocol/scratch_frame.h"
#include "transport/ring/batch_record.h"
#include "transport/ring/ring_transport.h"

namespace tensorferry::transport {

RingEnd::RingEnd(RingTransport& transport, protocol::PeerId peer, std::shared_ptr<RingPair> rings,
                 Ring& input)
    : transport_(transport), peer_(peer), rings_(std::move(rings)), input_(input) {
  transport_.ends_.push_back(this);
  transport_.ends_changed_ = true;
}

// The transport may be going through its list, so the entry is only blanked.
void RingEnd::Close() {
  if (!std::exchange(open_, false)) return;
  *std::ranges::find(transport_.ends_, this) = nullptr;
  transport_.ends_changed_ = true;
}

RingWriter::RingWriter(RingTransport& transport, protocol::PeerId peer,
                       std::shared_ptr<RingPair> rings, io::Fd wake,
                       std::function<void(std::string_view)> on_record)
    : RingEnd(transport, peer, rings, rings->releases),
      wake_(std::move(wake)),
      on_record_(std::move(on_record)) {
  transport_.writers_[peer] = this;
}

void RingWriter::StopFrames() {
  transport_.writers_.erase(peer_);
  backlog_ = {};
  flushed_ = 0;
}

void RingWriter::Send(const pb::Frame& frame) {
  AppendRecord(frame, backlog_);
  Flush();
}

void RingWriter::Send(const protocol::Batch& batch) {
  AppendBatchRecord(batch, backlog_);
  Flush();
}

void RingWriter::Flush() {
  if (backlog_.empty()) return;
  Ring& ring = rings_->frames;
  const auto write = [&] {
    flushed_ += ring.Write(std::string_view(backlog_).substr(flushed_));
    return flushed_ == backlog_.size();
  };
  if (!write()) {
    ring.WaitForRoom();
    write();
  }
  if (ring.TakeReaderWait()) ::eventfd_write(wake_.get(), 1);
  if (flushed_ < backlog_.size() / 2) return;
  backlog_.erase(0, std::exchange(flushed_, 0));
  if (backlog_.empty() && backlog_.capacity() > kMiB) backlog_.shrink_to_fit();
}

void RingWriter::Read() {
  if (records_.Fill(input_)) {
    while (const auto record = records_.Next()) on_record_(*record);
    return;
  }
  transport_.on_malformed_(peer_, "its ring of releases is corrupt");
  StopFrames();
  Close();
}

// The eventfd only wakes a thread, which then looks at every ring.
RingReader::RingReader(RingTransport& transport, protocol::PeerId peer,
                       std::shared_ptr<RingPair> rings, io::Fd wake, io::Poller& poller,
                       std::function<void(Signal)> signal)
    : RingEnd(transport, peer, rings, rings->frames),
      wake_(std::move(wake)),
      watch_(poller, wake_.get(), true, [] {}),
      signal_(std::move(signal)) {}

void RingReader::Read() {
  const bool sound = ReadFrames();
  if (!sound) transport_.on_malformed_(peer_, "its ring of frames is corrupt");
  // Only over ZeroMQ can a peer that we have forgotten be told to say hello again.
  if (sound && (has_session_ || !has_had_session_)) return;
  Close();
  signal_(Signal::kStopped);
}

bool RingReader::ReadFrames() {
  if (!records_.Fill(input_)) return false;
  if (input_.TakeWriterWait()) signal_(Signal::kHasRoom);
  while (const auto record = records_.Next()) {
    has_session_ = transport_.sessions_.Find(peer_) != nullptr;
    has_had_session_ = has_had_session_ || has_session_;
    if (!IsBatchRecord(*record)) {
      if (!ReadFrame(*record)) return false;
    } else if (ReadBatchRecord(*record, transport_.decoded_)) {
      transport_.sessions_.Receive(peer_, transport_.decoded_);
    } else {
      return false;
    }
  }
  return true;
}

bool RingReader::ReadFrame(std::string_view record) {
  protocol::ScratchFrame frame;
  if (!frame->ParseFromArray(record.data(), static_cast<int>(record.size())) ||
      frame->epoch() == 0 || frame->has_batch() || frame->channel().has_bytes()) {
    return false;
  }
  transport_.sessions_.Receive(peer_, *frame);
  return true;
}

}  // namespace tensorferry::transport
