#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/fd.h"
#include "io/poller.h"
#include "io/run_dir.h"
#include "tensorferry/config.h"
#include "tensorferry/message.h"
#include "transport/keys.h"
#include "transport/name_guard.h"

namespace tensorferry::transport {

// An endpoint's claim to its name, and the sockets at which peers find it.
class Presence {
 public:
  // An empty name asks for a unique one. Throws ConfigError or Exhausted.
  Presence(std::string name, const Config& config);
  Presence(const Presence&) = delete;
  Presence& operator=(const Presence&) = delete;

  const Peer& self() const { return self_; }
  const io::RunDir& run_dir() const { return run_dir_; }
  const std::optional<Keys>& keys() const { return keys_; }

  // A listening SOCK_SEQPACKET socket in run_dir, at InstanceStem + `suffix`. Throws ConfigError.
  io::Fd ListenAsInstance(std::string_view suffix);
  // The sockets at which peers find it by name: ZeroMQ's own, and the gate in front of that. Call
  // it once, and last, since whoever finds these must find the others.
  struct NamedListeners {
    io::Fd local;
    io::Fd gate;
  };
  NamedListeners ListenByName();
  // Empty unless `listen` is set.
  io::Fd TakeTcpListener() { return std::move(tcp_listener_); }

  // Whether all of its files are still in run_dir.
  bool IsIntact() const;
  // Makes again those that are not. A new local listener goes to `on_local_listener`. Each of the
  // others takes the descriptor number of the one that was handed over, which must still be open.
  // Throws ConfigError or Exhausted, and can then be called again.
  void Restore(io::Poller& poller, const std::function<void(io::Fd)>& on_local_listener);

 private:
  struct Listener {
    std::string file;
    int number = -1;  // Of the descriptor that was handed over.
  };

  void Relisten(const Listener& listener, io::Poller& poller) const;
  [[noreturn]] void RefuseTakenName() const;

  Peer self_;
  std::optional<Keys> keys_;
  io::RunDir run_dir_;
  std::optional<io::RunDir::Lease> name_lease_;
  std::optional<io::RunDir::Lease> instance_lease_;
  std::optional<NameGuard> name_guard_;
  std::vector<Listener> instance_listeners_;
  Listener gate_;
  io::Fd tcp_listener_;
};

}  // namespace tensorferry::transport
