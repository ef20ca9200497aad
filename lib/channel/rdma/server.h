#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <thread>

#include "channel/rdma/domain.h"

namespace tensorferry::channel::rdma {

// Lets peers read our registered memory through one device. Its thread accepts their connections,
// and with a provider that has no hardware, also sends the bytes.
class ReadServer {
 public:
  // Throws PeerLost or Exhausted.
  explicit ReadServer(const std::shared_ptr<const Domain>& domain);
  ~ReadServer();
  ReadServer(const ReadServer&) = delete;
  ReadServer& operator=(const ReadServer&) = delete;

  const std::string& address() const { return address_; }
  // A byte that peers may read at any time.
  RemotePlace probe() const { return probe_region_.PlaceOf(probe_.data()); }

 private:
  void Serve();

  std::array<std::byte, 1> probe_{};
  MemoryRegion probe_region_;
  Port port_;
  const std::string address_;
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};

}  // namespace tensorferry::channel::rdma
