#pragma once

#include <list>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/clock.h"
#include "pipeline/spec/spec.h"
#include "up/child.h"

namespace tensorferry::up {

// The gateway and every worker of a pipeline file, as processes of this machine. Destroying it
// kills them.
class Supervisor {
 public:
  struct Options {
    std::vector<std::string> flags;          // For every process.
    std::vector<std::string> gateway_flags;  // These override `flags`.
    bool quiet = false;                      // Show only what they log.
  };

  Supervisor(const std::string& file, const Options& options);

  // Waits a moment for output and prints it, and restarts any worker that has died.
  // Throws ProcessFailed if a process has ended and a restart would not help.
  void Step();
  // Steps until every stage is ready. Throws Stopped too.
  void AwaitReady();
  // Drains the gateway, and then the workers.
  void Stop();

  const std::string& address() const { return address_; }
  pid_t gateway_pid() const { return members_.front().child->pid(); }

 private:
  struct Member {
    std::string name;
    std::vector<std::string> arguments;
    Duration drain_timeout;
    std::optional<Child> child;
    base::Time restart_at;
  };

  void Start(Member& member);
  void Relay(Duration timeout);
  void Take(const Member& member, std::string_view line);
  void Show(std::string_view name, std::string_view line) const;
  void Stop(std::list<Member>::iterator first, std::list<Member>::iterator last);

  bool quiet_;
  std::list<Member> members_;  // The gateway is first.
  std::size_t width_ = 0;
  std::string address_;
  bool ready_ = false;
};

}  // namespace tensorferry::up
