#include "link/presence.h"

#include <fmt/core.h>
#include <sys/socket.h>

#include <utility>

#include "base/random.h"
#include "base/text.h"
#include "link/address.h"
#include "link/sockets.h"
#include "tensorferry/error.h"

namespace tensorferry::link {
namespace {

Peer NewIdentity(std::string name, const Config& config) {
  const std::uint64_t instance = base::RandomId();
  if (name.empty()) name = fmt::format("endpoint-{:016x}", instance);
  CheckEndpointName(name);
  return {.name = std::move(name), .group = config.group, .instance = instance};
}

}  // namespace

Presence::Presence(std::string name, const Config& config)
    : self_(NewIdentity(std::move(name), config)), keys_(Keys::Load(config)), run_dir_(config) {
  run_dir_.Sweep();
  const auto acquire = [&](const std::string& stem) {
    auto lease = run_dir_.Acquire(stem);
    if (lease) return std::move(*lease);
    throw ConfigError(fmt::format(
        "the name {} is taken in group {} by a live endpoint (run_dir {}). Choose another name, or "
        "give each deployment its own group",
        base::Quote(self_.name), base::Quote(self_.group), base::Quote(run_dir_.path())));
  };
  const std::string name_stem = NameStem(self_.group, self_.name);
  name_lease_.emplace(acquire(name_stem));
  instance_lease_.emplace(acquire(InstanceStem(self_.instance)));

  // The handoff socket first: whoever hears our hello must find it.
  handoff_listener_ = ListenUnix(run_dir_, HandoffSocketFile(self_.instance), SOCK_SEQPACKET);
  door_listener_ = ListenUnix(run_dir_, DoorFile(name_stem), SOCK_SEQPACKET);
  local_listener_ = ListenUnix(run_dir_, ZmqSocketFile(name_stem), SOCK_STREAM);
  TcpListener tcp = ListenTcp(config);
  tcp_listener_ = std::move(tcp.socket);
  if (keys_) tcp.advertised.key = ToHex(keys_->own.public_key);
  self_.address = (tcp_listener_ ? tcp.advertised : Address{self_.group, self_.name}).ToString();
}

}  // namespace tensorferry::link
