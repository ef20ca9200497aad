#pragma once

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "channel/rdma/devices.h"
#include "channel/rdma/libfabric.h"

// libfabric's objects. What fails throws PeerLost, with the call's name.
namespace tensorferry::channel::rdma {

// Where a peer can read some bytes.
struct RemotePlace {
  std::uint64_t address = 0;
  std::uint64_t key = 0;
};

// One opened device. Thread-safe.
class Domain {
 public:
  explicit Domain(DeviceInfo device);

  const DeviceInfo& device() const { return device_; }
  fid_domain* get() const { return domain_.get(); }

 private:
  DeviceInfo device_;
  Owned<fid_fabric> fabric_;
  Owned<fid_domain> domain_;
};

// Memory that peers can read through one device, and that our reads can fill.
class MemoryRegion {
 public:
  MemoryRegion(std::shared_ptr<const Domain> domain, std::span<std::byte> bytes);

  RemotePlace PlaceOf(const std::byte* address) const;
  void* descriptor() const { return fi_mr_desc(region_.get()); }

 private:
  std::shared_ptr<const Domain> domain_;
  std::uintptr_t origin_ = 0;  // What remote addresses count from.
  Owned<fid_mr> region_;
};

// An endpoint with its own queues, for one thread. Destroying it is the only way to take back a
// read.
class Port {
 public:
  explicit Port(std::shared_ptr<const Domain> domain);

  std::string address() const;
  // Names the one peer that it reads from.
  void SetPeer(std::string_view address);

  // False if there is no room in the queue, or no connection yet. `token` must not be 0.
  bool TryRead(std::span<std::byte> to, const MemoryRegion& region, RemotePlace from,
               std::uintptr_t token);
  // Waits for reads to end, and gives their tokens. Some providers also serve peers' reads only
  // here.
  std::span<std::uintptr_t> Await(std::span<std::uintptr_t> room, Duration timeout);
  // Ends an Await. This one method is for any thread.
  void Wake() const;

 private:
  std::shared_ptr<const Domain> domain_;
  Owned<fid_av> peers_;
  Owned<fid_cq> completions_;
  Owned<fid_ep> endpoint_;
  fi_addr_t peer_ = FI_ADDR_NOTAVAIL;
};

}  // namespace tensorferry::channel::rdma
