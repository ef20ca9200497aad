#include "conformance/fixture.h"

#include <cstring>
#include <utility>

#include "support/rdma.h"

namespace tensorferry::testing {

TensorRef Placement::Put(TensorRef view, std::span<const std::byte> storage) const {
  auto* const copy = static_cast<std::byte*>(::operator new(storage.size()));
  view.owner = std::shared_ptr<std::byte>(copy, [size = storage.size()](std::byte* bytes) {
    std::memset(bytes, 0xee, size);
    ::operator delete(bytes);
  });
  std::memcpy(copy, storage.data(), storage.size());
  view.data = copy + (static_cast<const std::byte*>(view.data) - storage.data());
  return view;
}

void Placement::Read(const Tensor& tensor, std::span<std::byte> out) const { tensor.CopyTo(out); }

namespace {

void UseRings(Config& config) {
  config.lane = Lane::kRing;
  config.spin = 20us;
}

void UseThreeStreams(Config& config) { config.tcp_streams = 3; }

void UseDeviceArena(Config& config) {
  config.cuda_arena = 128 * kMiB;
  config.channels.emplace_back("shm");
}

void ForbidShm(Config& config) { config.paths = {Path::kFile, Path::kInline}; }

}  // namespace

std::vector<Way> Ways(const Placement* placement) {
  std::vector<Way> ways = {
      {"Shm", "shm", Path::kShm, true},
      {"ShmByRing", "shm", Path::kShm, true, UseRings},
      {"File", "shm", Path::kFile, true, ForbidShm},
      {"InlineOnOneNode", "chunked", Path::kInline, true},
      {"InlineOverTcp", "chunked", Path::kInline, false},
      {"Tcp", "tcp", Path::kInline, false, UseThreeStreams},
      {"Rdma", "rdma", Path::kRdma, false, UseRdma},
  };
  if (placement != &kHostPlacement)
    ways.push_back({"Gpu", "gpu", Path::kGpu, true, UseDeviceArena});
  for (Way& way : ways) way.placement = placement;
  return ways;
}

Conformance::Conformance()
    : sender_config(node.config()),
      receiver_config(GetParam().same_node ? node.config() : other_node.config()) {
  GetParam().placement->Prepare();
  for (Config* config : {&sender_config, &receiver_config}) {
    config->channels = {GetParam().channel};
    if (!GetParam().same_node) config->listen = "tcp://127.0.0.1:0";
    GetParam().configure(*config);
  }
}

Conformance::~Conformance() = default;

Endpoint& Conformance::sender() {
  return sender_ ? *sender_ : sender_.emplace("sender", sender_config);
}

Endpoint& Conformance::receiver() {
  return receiver_ ? *receiver_ : receiver_.emplace("receiver", receiver_config);
}

TensorRef Conformance::Placed(TensorRef view, std::span<const std::byte> storage) {
  return GetParam().placement->Put(std::move(view), storage);
}

TensorRef Conformance::Source(std::uint64_t size, std::uint64_t seed, std::string name) {
  const TensorRef pattern = PatternTensor(size, seed, std::move(name));
  return Placed(pattern, {static_cast<const std::byte*>(pattern.data), size});
}

::testing::AssertionResult Conformance::Holds(const Tensor& tensor, std::uint64_t size,
                                              std::uint64_t seed) {
  const TensorRef room = PatternTensor(tensor.nbytes(), ~seed);
  const std::span bytes(static_cast<std::byte*>(const_cast<void*>(room.data)), tensor.nbytes());
  GetParam().placement->Read(tensor, bytes);
  return HasPattern(bytes, size, seed);
}

Delivery Conformance::Send(std::uint64_t size, std::uint64_t seed, const SendOptions& options) {
  return sender().Send(receiver().address(), {Source(size, seed)}, options);
}

Message Conformance::Recv(RecvOptions options) {
  options.timeout = options.timeout.value_or(kPatient);
  return receiver().Recv(options);
}

::testing::AssertionResult Conformance::Receives(std::uint64_t size, std::uint64_t seed,
                                                 const RecvOptions& options) {
  return Holds(Recv(options)["x"], size, seed);
}

::testing::AssertionResult Conformance::Reaches(Endpoint& endpoint, const std::string& metric,
                                                double value) {
  if (Eventually([&] { return endpoint.stats().at(metric) == value; }))
    return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << metric << " of " << endpoint.name() << " stays at "
                                       << endpoint.stats().at(metric) << ", not " << value;
}

::testing::AssertionResult Conformance::AllSlotsReturn() {
  const auto senders = Reaches(sender(), "arena_live_slots", 0);
  return senders ? Reaches(receiver(), "arena_live_slots", 0) : senders;
}

}  // namespace tensorferry::testing
