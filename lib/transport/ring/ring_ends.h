#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "io/poller.h"
#include "protocol/batch.h"
#include "protocol/messages.h"
#include "protocol/wire_fwd.h"
#include "transport/ring/ring.h"

// The two ends of one pair of rings, between peers on one node. Whoever has a socket to the peer
// passes it the descriptors, and owns an end. docs/protocol.md has the rules.
namespace tensorferry::transport {

class RingTransport;

// What both ends have: a ring to read, which the transport polls for as long as the end is open.
class RingEnd {
 public:
  RingEnd(RingTransport& transport, protocol::PeerId peer, std::shared_ptr<RingPair> rings,
          Ring& input);
  virtual ~RingEnd() { Close(); }
  RingEnd(const RingEnd&) = delete;
  RingEnd& operator=(const RingEnd&) = delete;

  const std::shared_ptr<RingPair>& rings() const { return rings_; }

 protected:
  friend class RingTransport;

  // Takes in what `input_` holds now.
  virtual void Read() = 0;
  void Close();

  RingTransport& transport_;
  const protocol::PeerId peer_;
  const std::shared_ptr<RingPair> rings_;
  Ring& input_;
  RecordReader records_;
  bool open_ = true;
};

// Writes frames, and reads the records that come back.
class RingWriter final : public RingEnd {
 public:
  RingWriter(RingTransport& transport, protocol::PeerId peer, std::shared_ptr<RingPair> rings,
             io::Fd wake, std::function<void(std::string_view)> on_record);
  ~RingWriter() override { StopFrames(); }

  // Never blocks: what the ring does not take waits here.
  void Send(const pb::Frame& frame);
  void Send(const protocol::Batch& batch);
  // For when the reader says that there is room.
  void Flush();
  // For when it says that it reads no more. Frames then take the next transport.
  void StopFrames();

 private:
  void Read() override;

  const io::Fd wake_;  // An eventfd.
  const std::function<void(std::string_view)> on_record_;
  std::string backlog_;
  std::size_t flushed_ = 0;  // Of the backlog.
};

// Reads frames.
class RingReader final : public RingEnd {
 public:
  // What the writer must be told, by other means.
  enum class Signal : std::uint8_t { kHasRoom, kStopped };

  RingReader(RingTransport& transport, protocol::PeerId peer, std::shared_ptr<RingPair> rings,
             io::Fd wake, io::Poller& poller, std::function<void(Signal)> signal);

 private:
  void Read() override;
  // False if the ring is corrupt.
  bool ReadFrames();
  bool ReadFrame(std::string_view record);

  const io::Fd wake_;
  const io::Poller::Watch watch_;
  const std::function<void(Signal)> signal_;
  bool has_had_session_ = false;
  bool has_session_ = false;
};

}  // namespace tensorferry::transport
