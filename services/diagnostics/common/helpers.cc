#include "diagnostics/common/helpers.h"

#include <algorithm>
#include <fstream>
#include <memory>
#include <random>
#include <thread>

#include "base/clock.h"
#include "cli/stop.h"

namespace tensorferry::diagnostics {

std::vector<TensorRef> RandomTensors(std::size_t count, const std::vector<std::int64_t>& shape,
                                     std::uint64_t seed) {
  // With the exponent's top bit clear, each of four values is below 2 in magnitude.
  constexpr std::uint64_t kFinite = 0xbfff'bfff'bfff'bfff;
  std::mt19937_64 random(seed);
  std::vector<TensorRef> tensors;
  for (std::size_t i = 0; i < count; ++i) {
    auto words = std::make_shared<std::vector<std::uint64_t>>((ByteSize(kBFloat16, shape) + 7) / 8);
    for (std::uint64_t& word : *words) word = random() & kFinite;
    tensors.push_back({.name = "t" + std::to_string(i),
                       .data = words->data(),
                       .dtype = kBFloat16,
                       .shape = shape,
                       .owner = words});
  }
  return tensors;
}

Path PreferredPath(Config config) {
  config.paths = Config().paths;
  config.arena_max.reset();
  config.cuda_device.reset();
  config.send_timeout = config.peer_timeout = std::chrono::seconds(30);
  config.log_level = LogLevel::kError;
  Endpoint sender({}, config);
  Endpoint receiver({}, config);
  sender.Send(receiver.address(), {}).Wait();
  receiver.Recv();
  return sender.peers().at(0).path.value();
}

std::uint64_t StatusBytes(const std::string& field) {
  std::ifstream status("/proc/self/status");
  std::uint64_t kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == field + ":") status >> kibibytes;
  }
  return kibibytes * kKiB;
}

void AwaitReleases(const Endpoint& endpoint) {
  const auto holds = [](const PeerStatus& status) { return status.held_bytes > 0; };
  const base::Time deadline = base::Clock::now() + std::chrono::seconds(60);
  for (;;) {
    const std::vector<PeerStatus> peers = endpoint.peers();
    if (std::none_of(peers.begin(), peers.end(), holds)) return;
    cli::ThrowIfStopRequested();
    if (base::Clock::now() > deadline) throw Timeout("the receiver released nothing in 60s");
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
}

}  // namespace tensorferry::diagnostics
