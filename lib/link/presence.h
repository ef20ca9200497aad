#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "base/fd.h"
#include "base/run_dir.h"
#include "link/keys.h"
#include "link/name_guard.h"
#include "link/poller.h"
#include "tensorferry/config.h"
#include "tensorferry/message.h"

namespace tensorferry::link {

// An endpoint's claim to its name, and the sockets at which peers find it.
class Presence {
 public:
  // An empty name asks for a unique one. Throws ConfigError or Exhausted.
  Presence(std::string name, const Config& config);
  Presence(const Presence&) = delete;
  Presence& operator=(const Presence&) = delete;

  const Peer& self() const { return self_; }
  const base::RunDir& run_dir() const { return run_dir_; }
  const std::optional<Keys>& keys() const { return keys_; }

  // Each is handed over once. The TCP one is empty unless `listen` is set.
  base::Fd TakeDoorListener() { return std::move(door_.socket); }
  base::Fd TakeLocalListener() { return std::move(local_listener_); }
  base::Fd TakeTcpListener() { return std::move(tcp_listener_); }
  base::Fd TakeHandoffListener() { return std::move(handoff_.socket); }
  base::Fd TakeReportListener() { return std::move(report_.socket); }

  // Whether all of its files are still in run_dir.
  bool IsIntact() const;
  // Makes again those that are not. A new local listener goes to `on_local_listener`. Each of the
  // others takes the descriptor number of the one that was handed over, which must still be open.
  // Throws ConfigError or Exhausted, and can then be called again.
  void Restore(Poller& poller, const std::function<void(base::Fd)>& on_local_listener);

 private:
  struct Listener {
    std::string file;
    base::Fd socket;  // Until it is handed over.
    int number = -1;
  };

  Listener Listen(std::string file) const;
  void Relisten(const Listener& listener, Poller& poller) const;
  [[noreturn]] void RefuseTakenName() const;

  Peer self_;
  std::optional<Keys> keys_;
  base::RunDir run_dir_;
  std::optional<base::RunDir::Lease> name_lease_;
  std::optional<base::RunDir::Lease> instance_lease_;
  std::optional<NameGuard> name_guard_;
  Listener door_;
  Listener handoff_;
  Listener report_;
  base::Fd local_listener_;
  base::Fd tcp_listener_;
};

}  // namespace tensorferry::link
