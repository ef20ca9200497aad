#include "channel/rdma/domain.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>

#include <bit>
#include <chrono>
#include <utility>

#include "base/random.h"
#include "tensorferry/error.h"

namespace tensorferry::channel::rdma {
namespace {

// `open` takes the place for the new object.
template <typename Object>
Owned<Object> OpenFid(const char* call, const auto& open) {
  Object* object = nullptr;
  Require(open(&object), call);
  return Owned<Object>(object);
}

}  // namespace

Domain::Domain(DeviceInfo device) : device_(std::move(device)) {
  fi_info* const info = device_.info.get();
  fabric_ = OpenFid<fid_fabric>("fi_fabric", [&](auto made) {
    return Libfabric::Get().fabric(info->fabric_attr, made, nullptr);
  });
  domain_ = OpenFid<fid_domain>(
      "fi_domain", [&](auto made) { return fi_domain(fabric_.get(), info, made, nullptr); });
}

MemoryRegion::MemoryRegion(std::shared_ptr<const Domain> domain, std::span<std::byte> bytes)
    : domain_(std::move(domain)) {
  const fi_domain_attr& attributes = *domain_->device().info->domain_attr;
  if ((attributes.mr_mode & FI_MR_VIRT_ADDR) == 0)
    origin_ = std::bit_cast<std::uintptr_t>(bytes.data());
  // Where the key is ours to choose, it is all that keeps strangers out.
  const std::uint64_t key = base::RandomId() >> (attributes.mr_key_size < 8 ? 32U : 1U);
  region_ = OpenFid<fid_mr>("fi_mr_reg", [&](auto made) {
    return fi_mr_reg(domain_->get(), bytes.data(), bytes.size(), FI_READ | FI_REMOTE_READ, 0, key,
                     0, made, nullptr);
  });
}

RemotePlace MemoryRegion::PlaceOf(const std::byte* address) const {
  return {std::bit_cast<std::uintptr_t>(address) - origin_, fi_mr_key(region_.get())};
}

Port::Port(std::shared_ptr<const Domain> domain) : domain_(std::move(domain)) {
  fid_domain* const parent = domain_->get();
  fi_av_attr for_peers{};
  fi_cq_attr for_completions{.format = FI_CQ_FORMAT_CONTEXT, .wait_obj = FI_WAIT_UNSPEC};
  peers_ = OpenFid<fid_av>(
      "fi_av_open", [&](auto made) { return fi_av_open(parent, &for_peers, made, nullptr); });
  completions_ = OpenFid<fid_cq>(
      "fi_cq_open", [&](auto made) { return fi_cq_open(parent, &for_completions, made, nullptr); });
  endpoint_ = OpenFid<fid_ep>("fi_endpoint", [&](auto made) {
    return fi_endpoint(parent, domain_->device().info.get(), made, nullptr);
  });
  Require(fi_ep_bind(endpoint_.get(), &peers_->fid, 0), "fi_ep_bind");
  Require(fi_ep_bind(endpoint_.get(), &completions_->fid, FI_TRANSMIT | FI_RECV), "fi_ep_bind");
  Require(fi_enable(endpoint_.get()), "fi_enable");
}

std::string Port::address() const {
  std::string address(FI_NAME_MAX, '\0');
  std::size_t size = address.size();
  Require(fi_getname(&endpoint_->fid, address.data(), &size), "fi_getname");
  address.resize(size);
  return address;
}

void Port::SetPeer(std::string_view peers_address) {
  // libfabric takes no length, and would read past the end of a shorter one.
  if (peers_address.size() != address().size()) throw PeerLost("its address is of another kind");
  if (fi_av_insert(peers_.get(), peers_address.data(), 1, &peer_, 0, nullptr) != 1)
    throw PeerLost("libfabric refuses its address");
}

bool Port::TryRead(std::span<std::byte> to, const MemoryRegion& region, RemotePlace from,
                   std::uintptr_t token) {
  const auto result = fi_read(endpoint_.get(), to.data(), to.size(), region.descriptor(), peer_,
                              from.address, from.key, std::bit_cast<void*>(token));
  if (result == -FI_EAGAIN) return false;
  Require(result, "fi_read");
  return true;
}

std::span<std::uintptr_t> Port::Await(std::span<std::uintptr_t> room, Duration timeout) {
  static_assert(sizeof(fi_cq_entry) == sizeof(std::uintptr_t));
  const auto milliseconds = std::chrono::ceil<std::chrono::milliseconds>(timeout).count();
  const auto count = fi_cq_sread(completions_.get(), room.data(), room.size(), nullptr,
                                 static_cast<int>(milliseconds));
  if (count == -FI_EAVAIL) {
    fi_cq_err_entry failure{};
    Require(fi_cq_readerr(completions_.get(), &failure, 0), "fi_cq_readerr");
    Require(failure.err > 0 ? -failure.err : -FI_EOTHER, "a read");
  }
  if (count == -FI_EAGAIN || count == -FI_EINTR || count == -FI_ECANCELED || count == -FI_ETIMEDOUT)
    return {};
  Require(count, "fi_cq_sread");
  return room.first(count);
}

void Port::Wake() const { fi_cq_signal(completions_.get()); }

}  // namespace tensorferry::channel::rdma
