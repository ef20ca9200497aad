#include "faults/fake_peer.h"

#include <sys/socket.h>
#include <zmq.hpp>

#include <stdexcept>

#include "base/clock.h"
#include "channel/shm/shm_channel.h"
#include "protocol/limits.h"
#include "support/pattern.h"
#include "transport/address.h"
#include "transport/sockets.h"

namespace tensorferry::testing {
namespace {

constexpr std::uint64_t kInstance = 0xfa4e;
constexpr Duration kForever = std::chrono::hours(1);

std::string HandoffFile(std::uint64_t instance) {
  return transport::InstanceStem(instance).append(channel::kHandoffSuffix);
}

}  // namespace

struct FakePeer::Zmq {
  void SetTimeouts() {
    socket.set(zmq::sockopt::linger, 0);
    socket.set(zmq::sockopt::rcvtimeo, 100);
    socket.set(zmq::sockopt::sndtimeo, 30'000);
  }

  zmq::context_t context;
  zmq::socket_t socket{context, zmq::socket_type::dealer};
  std::optional<std::string> route;  // Set if it listens.
};

FakePeer::FakePeer(const Config& config)
    : run_dir_(config),
      handoff_listener_(transport::ListenUnix(run_dir_, HandoffFile(kInstance), SOCK_SEQPACKET)),
      zmq_(std::make_unique<Zmq>()) {
  zmq_->SetTimeouts();
}

FakePeer::~FakePeer() = default;

void FakePeer::Dial(const Text& address) { zmq_->socket.connect(address.str()); }

Text FakePeer::Listen() {
  zmq_->socket = zmq::socket_t(zmq_->context, zmq::socket_type::router);
  zmq_->SetTimeouts();
  zmq_->route.emplace();
  zmq_->socket.bind("tcp://127.0.0.1:*");
  return zmq_->socket.get(zmq::sockopt::last_endpoint);
}

void FakePeer::SendParts(const std::vector<std::string>& parts) {
  if (zmq_->route) zmq_->socket.send(zmq::buffer(*zmq_->route), zmq::send_flags::sndmore);
  for (const std::string& part : parts) {
    const auto flags = &part == &parts.back() ? zmq::send_flags::none : zmq::send_flags::sndmore;
    ASSERT_TRUE(zmq_->socket.send(zmq::buffer(part), flags).has_value());
  }
}

void FakePeer::SendHello(const pb::Hello& hello) {
  pb::Frame frame;
  *frame.mutable_hello() = hello;
  Send(frame);
}

pb::Frame FakePeer::Await(const std::function<bool(const pb::Frame&)>& wanted) {
  const base::Time deadline = base::Clock::now() + std::chrono::seconds(30);
  while (base::Clock::now() < deadline) {
    zmq::message_t part;
    pb::Frame frame;
    if (!zmq_->socket.recv(part)) continue;
    if (zmq_->route) {
      zmq_->route = part.to_string();
      if (!zmq_->socket.recv(part)) continue;
    }
    if (frame.ParseFromString(part.to_string()) && wanted(frame)) return frame;
  }
  throw std::runtime_error("the frame that the fake peer waits for has not come");
}

pb::Hello FakePeer::GoodHello() {
  pb::Hello hello;
  hello.set_version(protocol::kVersion);
  hello.set_oldest_version(protocol::kVersion);
  hello.set_instance(kInstance);
  hello.set_name("fake");
  hello.set_group("default");
  hello.set_address("local://default/fake");
  hello.set_inbox_max(kGiB);
  hello.set_paths(7);
  for (const std::string_view name : {"embedded", "shm", "chunked"}) {
    hello.mutable_channels()->mutable_text()->append(name);
    hello.mutable_channels()->add_sizes(name.size());
    hello.mutable_advertisements()->add_sizes(0);
  }
  hello.set_peer_timeout_ns(kForever.count());
  return hello;
}

pb::MessageDescriptor FakePeer::GoodDescriptor(std::uint64_t size, std::uint64_t seed) {
  pb::MessageDescriptor descriptor;
  descriptor.set_key(std::to_string(seed));
  pb::Tensors& tensors = *descriptor.mutable_tensors();
  tensors.mutable_names()->set_text("x");
  tensors.mutable_names()->add_sizes(1);
  tensors.add_dtypes(0x00010801);  // uint8
  tensors.set_ranks("\1");
  tensors.add_extents(static_cast<std::int64_t>(size));
  tensors.add_offsets(0);
  descriptor.set_size(size);
  descriptor.set_cost(size);
  descriptor.set_ttl_ns(kForever.count());
  descriptor.set_channel("embedded");
  descriptor.set_offer(PatternTensor(size, seed).data, size);
  return descriptor;
}

void FakePeer::Greet(const pb::Hello& hello) {
  SendHello(hello);
  peer_instance_ =
      Await([](const pb::Frame& frame) { return frame.has_hello(); }).hello().instance();
  peer_epoch_ = Await([](const pb::Frame& frame) { return frame.epoch() != 0; }).epoch();
  Send(NewFrame());
  Await([](const pb::Frame& frame) { return frame.peer_epoch() != 0; });
}

pb::Frame FakePeer::NewFrame() const {
  pb::Frame frame;
  frame.set_epoch(1);
  frame.set_peer_epoch(peer_epoch_);
  return frame;
}

void FakePeer::Send(pb::Entry entry) {
  pb::Frame frame = NewFrame();
  entry.set_seq(++last_seq_);
  *frame.mutable_entry() = std::move(entry);
  Send(frame);
}

void FakePeer::Send(const pb::MessageDescriptor& descriptor) {
  pb::Entry entry;
  *entry.mutable_message() = descriptor;
  Send(std::move(entry));
}

channel::HandoffSocket& FakePeer::lending() {
  if (!lending_) {
    pb::Handoff packet;
    packet.set_lender_instance(kInstance);
    lending_.emplace(transport::ConnectUnix(run_dir_, HandoffFile(peer_instance_)), poller_, [] {})
        .Send(packet);
  }
  return *lending_;
}

channel::HandoffSocket& FakePeer::borrowing() {
  if (borrowing_) return *borrowing_;
  const auto accept = [&] { return ::accept(handoff_listener_.get(), nullptr, nullptr); };
  return borrowing_.emplace(io::Fd::Open(accept), poller_, [] {});
}

void FakePeer::PassSegment(std::uint64_t id, int fd) {
  pb::Handoff packet;
  packet.mutable_segment()->set_id(id);
  EXPECT_EQ(lending().Pass(packet, fd), channel::HandoffSocket::Passed::kYes);
}

}  // namespace tensorferry::testing
