#include "transport/presence.h"

#include <fmt/core.h>
#include <sys/socket.h>

#include <algorithm>
#include <utility>

#include "base/random.h"
#include "base/text.h"
#include "io/descriptor_limit.h"
#include "tensorferry/error.h"
#include "transport/address.h"
#include "transport/sockets.h"

namespace tensorferry::transport {
namespace {

// For its directories, locks and sockets, and ZeroMQ's threads.
constexpr std::size_t kDescriptorsToStart = 20;
constexpr std::size_t kDescriptorsToRestore = 4;

Peer NewIdentity(std::string name, const Config& config) {
  io::RequireDescriptors(kDescriptorsToStart, "open an endpoint");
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
    if (!lease) RefuseTakenName();
    return std::move(*lease);
  };
  const std::string name_stem = NameStem(self_.group, self_.name);
  name_guard_.emplace(run_dir_, name_stem);
  name_lease_.emplace(acquire(name_stem));
  name_guard_->Hold();
  instance_lease_.emplace(acquire(InstanceStem(self_.instance)));

  TcpListener tcp = ListenTcp(config);
  tcp_listener_ = std::move(tcp.socket);
  if (keys_) tcp.advertised.key = ToHex(keys_->own.public_key);
  self_.address = (tcp_listener_ ? tcp.advertised : Address{self_.group, self_.name}).ToString();
}

void Presence::RefuseTakenName() const {
  throw ConfigError(fmt::format(
      "the name {} is taken in group {} by a live endpoint (run_dir {}). Choose another name, or "
      "give each deployment its own group",
      base::Quote(self_.name), base::Quote(self_.group), base::Quote(run_dir_.path())));
}

io::Fd Presence::ListenAsInstance(std::string_view suffix) {
  std::string file = InstanceStem(self_.instance).append(suffix);
  io::Fd socket = ListenUnix(run_dir_, file, SOCK_SEQPACKET);
  instance_listeners_.push_back({std::move(file), socket.get()});
  return socket;
}

Presence::NamedListeners Presence::ListenByName() {
  const std::string& stem = name_lease_->stem();
  NamedListeners listeners{ListenUnix(run_dir_, ZmqSocketFile(stem), SOCK_STREAM),
                           ListenUnix(run_dir_, GateFile(stem), SOCK_SEQPACKET)};
  gate_ = {GateFile(stem), listeners.gate.get()};
  return listeners;
}

void Presence::Relisten(const Listener& listener, io::Poller& poller) const {
  if (!run_dir_.Lacks(listener.file)) return;
  const io::Fd fresh = ListenUnix(run_dir_, listener.file, SOCK_SEQPACKET);
  poller.Replace(listener.number, fresh);
}

bool Presence::IsIntact() const {
  const auto is_missing = [&](const Listener& listener) { return run_dir_.Lacks(listener.file); };
  return !run_dir_.IsDeleted() && name_lease_->IsHeld() && instance_lease_->IsHeld() &&
         !is_missing(gate_) && std::ranges::none_of(instance_listeners_, is_missing) &&
         !run_dir_.Lacks(ZmqSocketFile(name_lease_->stem()));
}

void Presence::Restore(io::Poller& poller, const std::function<void(io::Fd)>& on_local_listener) {
  io::RequireDescriptors(kDescriptorsToRestore, "make its sockets");
  if (run_dir_.IsDeleted()) run_dir_.Reopen();
  if (!instance_lease_->Renew()) RefuseTakenName();
  run_dir_.RestoreMarkers();
  for (const Listener& listener : instance_listeners_) Relisten(listener, poller);

  if (!name_lease_->Renew()) RefuseTakenName();
  if (const std::string file = ZmqSocketFile(name_lease_->stem()); run_dir_.Lacks(file)) {
    on_local_listener(ListenUnix(run_dir_, file, SOCK_STREAM));
  }
  Relisten(gate_, poller);
}

}  // namespace tensorferry::transport
