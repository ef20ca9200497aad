#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "channel/shm/handoff_socket.h"
#include "transport/ring/ring.h"

// The ring lane between two same-node peers. docs/protocol.md has the rules.
namespace tensorferry::channel {

// The lender's end, which writes frames and reads releases.
class RingWriter {
 public:
  // Passes the rings and their bell to the borrower. Null if that cannot be done now.
  static std::unique_ptr<RingWriter> Offer(HandoffSocket& socket);

  RingWriter(std::shared_ptr<transport::RingPair> rings, io::Fd bell)
      : rings_(std::move(rings)), bell_(std::move(bell)) {}

  // Never blocks: what the ring does not take waits here.
  void Send(const pb::Frame& frame);
  void Flush();

  // False if the ring is corrupt.
  bool ReadReleases(const std::function<void(const pb::Handoff*)>& take);
  const std::shared_ptr<transport::RingPair>& rings() const { return rings_; }

 private:
  const std::shared_ptr<transport::RingPair> rings_;
  const io::Fd bell_;
  std::string backlog_;
  std::size_t flushed_ = 0;  // Of the backlog.
  transport::RecordReader releases_;
};

// The borrower's end, which reads frames.
class RingReader {
 public:
  RingReader(std::shared_ptr<transport::RingPair> rings, io::Fd bell, io::Poller& poller);

  // Gives `take` what is in the ring now. False if that is corrupt.
  bool ReadFrames(HandoffSocket& socket, const std::function<void(pb::Frame&)>& take);
  const std::shared_ptr<transport::RingPair>& rings() const { return rings_; }

 private:
  const std::shared_ptr<transport::RingPair> rings_;
  const io::Fd bell_;
  const io::Poller::Watch watch_;
  transport::RecordReader frames_;
};

}  // namespace tensorferry::channel
