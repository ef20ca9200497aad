#pragma once

#include <rdma/fabric.h>

#include <memory>

namespace tensorferry::channel::rdma {

// libfabric, loaded at run time so that one binary runs with or without it. Its other calls are
// inline, and go through the objects that these return.
struct Libfabric {
  // Throws ConfigError if it cannot be loaded.
  static const Libfabric& Get();

  decltype(&fi_getinfo) getinfo = nullptr;
  decltype(&fi_dupinfo) dupinfo = nullptr;
  decltype(&fi_freeinfo) freeinfo = nullptr;
  decltype(&fi_fabric) fabric = nullptr;
  const char* (*strerror)(int) = nullptr;
};

// Throws PeerLost, which names the call, if `result` is an error.
void Require(long result, const char* call);

struct CloseFid {
  void operator()(auto* object) const { fi_close(&object->fid); }
};
template <typename Object>
using Owned = std::unique_ptr<Object, CloseFid>;

// Owns a list of fi_info.
std::shared_ptr<fi_info> OwnInfo(fi_info* info);

}  // namespace tensorferry::channel::rdma
