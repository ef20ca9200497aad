#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "channel/shm/handoff_socket.h"
#include "faults/worker.h"
#include "io/fd.h"
#include "io/poller.h"
#include "io/run_dir.h"
#include "protocol/wire_fwd.h"
#include "tensorferry/wire/v1/wire.pb.h"

namespace tensorferry::testing {

// A peer called "fake" that speaks the wire protocol by hand, and so can break any of its rules.
// It runs ZeroMQ's threads in the test's own process: start no Worker while one exists.
class FakePeer {
 public:
  // It is on the node of `config`.
  explicit FakePeer(const Config& config);
  ~FakePeer();

  void Dial(const Text& address);
  // Listens instead, and returns the address. It then sends to whoever sent the last frame.
  Text Listen();

  // One ZeroMQ message, as given.
  void SendParts(const std::vector<std::string>& parts);
  void SendHello(const pb::Hello& hello);
  // Skips frames until one is `wanted`.
  pb::Frame Await(const std::function<bool(const pb::Frame&)>& wanted);

  static pb::Hello GoodHello();
  // A descriptor with the pattern embedded, as Self::Send would make it.
  static pb::MessageDescriptor GoodDescriptor(std::uint64_t size, std::uint64_t seed);

  // Opens a session, which the rest need.
  void Greet(const pb::Hello& hello = GoodHello());
  pb::Frame NewFrame() const;
  void Send(const pb::Frame& frame) { SendParts({frame.SerializeAsString()}); }
  // Each takes the next place in the stream.
  void Send(pb::Entry entry);
  void Send(const pb::MessageDescriptor& descriptor);
  // For entries that went by SendParts.
  void Skip(std::uint64_t entries) { last_seq_ += entries; }

  // Our ends of the sockets over which we lend to the peer, and borrow from it.
  channel::HandoffSocket& lending();
  channel::HandoffSocket& borrowing();
  void PassSegment(std::uint64_t id, int fd);

 private:
  struct Zmq;

  io::RunDir run_dir_;
  io::Fd handoff_listener_;
  io::Poller poller_;
  std::optional<channel::HandoffSocket> lending_;
  std::optional<channel::HandoffSocket> borrowing_;
  std::unique_ptr<Zmq> zmq_;
  std::uint64_t peer_instance_ = 0;
  std::uint64_t peer_epoch_ = 0;
  std::uint64_t last_seq_ = 0;
};

}  // namespace tensorferry::testing
