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
  ~Supervisor();
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;

  // Waits a moment for output and prints it, and restarts any worker that has died.
  // Throws ProcessFailed if the gateway has ended, or a worker has before all were first ready.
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
    base::Time started;
    base::Time restart_at;
    int restarts = 0;
    Duration pause{0};  // Before its last restart.
  };

  void Start(Member& member);
  void OnExit(Member& member, const Child::Exit& exit);
  void CheckFile();
  void Relay(Duration timeout);
  void Take(const Member& member, std::string_view line);
  void Show(std::string_view name, std::string_view line) const;
  void Stop(std::list<Member>::iterator first, std::list<Member>::iterator last);

  bool quiet_;
  // Every process reads the file as it was at the start, from `copy_`.
  const std::string file_;
  const std::string text_;
  const int copy_;
  bool file_differs_ = false;
  base::Time next_file_check_;
  std::list<Member> members_;  // The gateway is first.
  std::size_t width_ = 0;
  std::string address_;
  bool ready_ = false;
};

}  // namespace tensorferry::up
