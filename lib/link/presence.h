#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/fd.h"
#include "base/run_dir.h"
#include "link/keys.h"
#include "tensorferry/config.h"
#include "tensorferry/message.h"

namespace tensorferry::link {

// An endpoint's claim to its name, and the sockets at which peers find it.
class Presence {
 public:
  // An empty name asks for a unique one. Throws ConfigError.
  Presence(std::string name, const Config& config);
  Presence(const Presence&) = delete;
  Presence& operator=(const Presence&) = delete;

  const Peer& self() const { return self_; }
  const base::RunDir& run_dir() const { return run_dir_; }
  const std::optional<Keys>& keys() const { return keys_; }

  // Each is handed over once. The TCP one is empty unless `listen` is set.
  base::Fd TakeDoorListener() { return std::move(door_listener_); }
  base::Fd TakeLocalListener() { return std::move(local_listener_); }
  base::Fd TakeTcpListener() { return std::move(tcp_listener_); }
  base::Fd TakeHandoffListener() { return std::move(handoff_listener_); }

 private:
  Peer self_;
  std::optional<Keys> keys_;
  base::RunDir run_dir_;
  std::optional<base::RunDir::Lease> name_lease_;
  std::optional<base::RunDir::Lease> instance_lease_;
  base::Fd door_listener_;
  base::Fd local_listener_;
  base::Fd tcp_listener_;
  base::Fd handoff_listener_;
};

}  // namespace tensorferry::link
