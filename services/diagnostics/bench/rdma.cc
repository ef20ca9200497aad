// A get on the channel `rdma`, beside one bare read of the same bytes with the same provider.

#include <algorithm>
#include <array>
#include <cstring>

#include "channel/rdma/server.h"
#include "cli/stop.h"
#include "diagnostics/bench/comparison.h"
#include "diagnostics/bench/contender.h"
#include "diagnostics/common/helpers.h"
#include "diagnostics/common/scratch_dir.h"

namespace tensorferry::diagnostics::bench {
namespace {

namespace rdma = channel::rdma;

// Both sides' memory is in an arena, as the channel's is.
class BareRead {
 public:
  BareRead(const Config& config, std::span<std::byte> from, std::span<std::byte> to)
      : from_(from),
        to_(to),
        device_(rdma::ChooseDevices(config, "").front()),
        owner_(std::make_shared<rdma::Domain>(device_)),
        reader_(std::make_shared<rdma::Domain>(device_)),
        source_(owner_, from),
        target_(reader_, to),
        server_(owner_),
        port_(reader_) {
    port_.SetPeer(server_.address());
  }

  std::string subject() const { return device_.provider + " " + device_.name; }

  void Read() {
    std::array<std::uintptr_t, 1> token{};
    while (!port_.TryRead(to_, target_, source_.PlaceOf(from_.data()), 1)) {
      port_.Await(token, std::chrono::milliseconds(1));
      cli::ThrowIfStopRequested();
    }
    while (port_.Await(token, std::chrono::milliseconds(10)).empty()) cli::ThrowIfStopRequested();
  }

 private:
  std::span<std::byte> from_;
  std::span<std::byte> to_;
  rdma::DeviceInfo device_;
  std::shared_ptr<rdma::Domain> owner_;
  std::shared_ptr<rdma::Domain> reader_;
  rdma::MemoryRegion source_;
  rdma::MemoryRegion target_;
  rdma::ReadServer server_;
  rdma::Port port_;
};

}  // namespace

Comparisons CompareRdma(std::uint64_t bytes, std::uint64_t rounds, const Config& config) {
  const ScratchDir other_node(config.shm_dir);
  Config near = config;
  near.paths = {Path::kRdma, Path::kInline};
  near.listen = "tcp://127.0.0.1:0";
  Config far = near;
  far.run_dir = other_node.path();
  Endpoint owner({}, far);
  Endpoint reader({}, near);

  const TensorRef expected = RandomTensors(1, {static_cast<std::int64_t>(bytes / 2)}, 1).at(0);
  const std::string ticket =
      owner.Put({expected}, {.readers = std::nullopt, .ttl = std::chrono::hours(24)});
  const Buffer from = owner.Empty(expected.shape, expected.dtype);
  const Buffer to = reader.Empty(expected.shape, expected.dtype);
  std::memcpy(from.data(), expected.data, from.bytes().size());
  BareRead bare(config, from.bytes(), to.bytes());
  const auto check_and_wipe = [&](std::span<std::byte> arrived) {
    if (std::memcmp(arrived.data(), expected.data, arrived.size()) != 0)
      throw Corrupt("a read gave wrong bytes");
    std::ranges::fill(arrived, std::byte{});
  };
  const auto read = [&] {
    const Duration time = Time([&] { bare.Read(); });
    check_and_wipe(to.bytes());
    return time;
  };
  const auto get = [&] {
    std::optional<Message> message;
    const Duration time = Time([&] { message = reader.Get(ticket, {.timeout = kWaitTimeout}); });
    if (message->path() != Path::kRdma)
      throw Exhausted("the get did not go by RDMA. See `tensorferry doctor`");
    check_and_wipe(message->at(0).mutable_bytes());
    return time;
  };
  Comparison staged{"staged bytes", to.bytes().size(), {{"bare fi_read", read}, {"get", get}}};
  return {bare.subject(), {staged.Measure(rounds)}};
}

}  // namespace tensorferry::diagnostics::bench
