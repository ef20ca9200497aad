#pragma once

#include <sys/resource.h>
#include <sys/types.h>

#include <functional>
#include <string>

#include "io/fd.h"

// What sets one process apart from the rest, as a container would. All but SetLimit need root.
namespace tensorferry::testing {

inline constexpr uid_t kOtherUser = 61234;

// Moves this process into a network namespace with nothing but loopback. Whatever a test then binds
// or dials is its own. False without the privilege.
bool CanIsolate();

// These change the calling process.
void BecomeUser(uid_t user);
void SetHostName(const std::string& name);
void SetLimit(int resource, rlim_t soft);

// The one process that `fork` makes is PID 1 of a new namespace.
void InNewPidNamespace(const std::function<void()>& fork);

// A network namespace with loopback up.
class Network {
 public:
  Network();

  // Moves the calling process in.
  void Enter() const;
  // Runs a shell command inside, and expects it to succeed.
  void Run(const std::string& command) const;
  // How `ip` can name it.
  std::string path() const;

 private:
  pid_t owner_;
  io::Fd namespace_;
};

}  // namespace tensorferry::testing
