#include "channel/rdma/libfabric.h"

#include <dlfcn.h>
#include <fmt/core.h>

#include <array>
#include <csignal>
#include <cstdlib>

#include "base/text.h"
#include "tensorferry/error.h"

namespace tensorferry::channel::rdma {
namespace {

// The libraries of some providers take these signals for themselves as they load.
constexpr std::array kTakenSignals = {SIGINT, SIGTERM, SIGSEGV, SIGBUS, SIGILL, SIGABRT};

// NOLINTBEGIN(concurrency-mt-unsafe): libfabric takes these settings in no other way, and glibc
// keeps dlerror per thread.
Libfabric LoadLibfabric() {
  // With its cache of registrations, a segment that has gone would stay pinned and readable.
  ::setenv("FI_MR_CACHE_MAX_COUNT", "0", 0);
  // We send no messages, and by default each port has 64 MiB of buffers to receive them.
  ::setenv("FI_OFI_RXM_MSG_RX_SIZE", "128", 0);
  // Without a shared receive queue, ofi_rxm can post a buffer to a connection that it has just
  // freed, so a reader that hangs up would crash the owner.
  ::setenv("FI_OFI_RXM_USE_SRX", "1", 0);
  std::array<struct sigaction, kTakenSignals.size()> handlers{};
  for (std::size_t i = 0; i < handlers.size(); ++i)
    ::sigaction(kTakenSignals[i], nullptr, &handlers[i]);
  void* const library = ::dlopen("libfabric.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw ConfigError("there is no libfabric: " + base::Quote(::dlerror()));
  for (std::size_t i = 0; i < handlers.size(); ++i)
    ::sigaction(kTakenSignals[i], &handlers[i], nullptr);

  const auto find = [&]<typename Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(::dlsym(library, name));
    if (function == nullptr) throw ConfigError(fmt::format("libfabric lacks {}", name));
  };
  Libfabric loaded;
  find(loaded.getinfo, "fi_getinfo");
  find(loaded.dupinfo, "fi_dupinfo");
  find(loaded.freeinfo, "fi_freeinfo");
  find(loaded.fabric, "fi_fabric");
  find(loaded.strerror, "fi_strerror");
  return loaded;
}
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace

const Libfabric& Libfabric::Get() {
  static const Libfabric kLoaded = LoadLibfabric();
  return kLoaded;
}

void Require(long result, const char* call) {
  if (result >= 0) return;
  throw PeerLost(
      fmt::format("{} failed: {}", call, Libfabric::Get().strerror(static_cast<int>(-result))));
}

std::shared_ptr<fi_info> OwnInfo(fi_info* info) { return {info, Libfabric::Get().freeinfo}; }

}  // namespace tensorferry::channel::rdma
