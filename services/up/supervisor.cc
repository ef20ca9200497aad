#include "up/supervisor.h"

#include <poll.h>
#include <sysexits.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>

#include "base/text.h"
#include "cli/stop.h"
#include "cli/system.h"
#include "cli/terminal.h"
#include "gateway/server.h"

namespace tensorferry::up {
namespace {

constexpr Duration kStepTime = std::chrono::milliseconds(250);
constexpr Duration kStopStepTime = std::chrono::milliseconds(10);
constexpr Duration kRestartPause = std::chrono::seconds(1);
constexpr Duration kTimeToExit = std::chrono::seconds(5);

}  // namespace

Supervisor::Supervisor(const std::string& file, const Options& options) : quiet_(options.quiet) {
  pipeline::Spec spec = pipeline::Spec::Read(file);
  spec.Localize();
  const auto add = [&](const std::string& name, std::vector<std::string> arguments,
                       Duration drain_timeout) {
    arguments.insert(arguments.begin() + 1, options.flags.begin(), options.flags.end());
    arguments.insert(arguments.end(), {"--local", file.starts_with('-') ? "./" + file : file});
    Member& member = members_.emplace_back();
    member.name = name;
    member.arguments = std::move(arguments);
    member.drain_timeout = drain_timeout;
    width_ = std::max(width_, name.size());
  };
  std::vector<std::string> gateway = options.gateway_flags;
  gateway.insert(gateway.begin(), "gateway");
  add("gateway", std::move(gateway), spec.gateway.drain_timeout);
  for (const pipeline::StageSpec& stage : spec.stages) {
    for (const pipeline::ReplicaSpec& replica : stage.replicas) {
      add(replica.name, {"worker", "--stage", stage.name, "--replica", replica.name},
          stage.drain_timeout);
    }
  }
  for (Member& member : members_) Start(member);
}

void Supervisor::Start(Member& member) {
  member.child.emplace(member.arguments);
  if (!quiet_) Show(member.name, fmt::format("started, with pid {}", member.child->pid()));
}

void Supervisor::Show(std::string_view name, std::string_view line) const {
  const std::string text = fmt::format("{:{}} | {}", name, width_, base::Printable(line));
  quiet_ ? cli::ComplainLine(text) : cli::PrintLine(text);
}

void Supervisor::Take(const Member& member, std::string_view line) {
  const bool is_news = &member == &members_.front() &&
                       (line == gateway::kReady || line.starts_with(gateway::kListening));
  if (is_news && line == gateway::kReady) ready_ = true;
  if (is_news && line != gateway::kReady) address_ = line.substr(gateway::kListening.size());
  if (!is_news || !quiet_) Show(member.name, line);
}

void Supervisor::Relay(Duration timeout) {
  std::vector<pollfd> pipes;
  pipes.reserve(members_.size());
  for (const Member& member : members_)
    pipes.push_back({member.child ? member.child->fd() : -1, POLLIN, 0});
  ::poll(pipes.data(), pipes.size(), static_cast<int>(timeout / std::chrono::milliseconds(1)));
  auto pipe = pipes.begin();
  for (Member& member : members_) {
    if (pipe++->revents != 0)
      member.child->ReadLines([&](std::string_view line) { Take(member, line); });
  }
}

void Supervisor::Step() {
  Relay(kStepTime);
  for (Member& member : members_) {
    if (!member.child && base::Clock::now() >= member.restart_at) Start(member);
    const std::optional<int> status = member.child ? member.child->Status() : std::nullopt;
    if (!status) continue;
    for (int pass = 0; pass < 2; ++pass) Relay({});  // Its last lines, and its pipe's end.
    if (!ready_ || status == EX_CONFIG || &member == &members_.front()) {
      throw cli::ProcessFailed(fmt::format("{} exited with {}", member.name, *status),
                               status == EX_CONFIG ? EX_CONFIG : EXIT_FAILURE);
    }
    Show(member.name, fmt::format("exited with {}, and will be started again", *status));
    member.child.reset();
    member.restart_at = base::Clock::now() + kRestartPause;
  }
}

void Supervisor::AwaitReady() {
  while (!ready_) {
    cli::ThrowIfStopRequested();
    Step();
  }
}

void Supervisor::Stop() {
  Stop(members_.begin(), std::next(members_.begin()));
  Stop(std::next(members_.begin()), members_.end());
}

void Supervisor::Stop(std::list<Member>::iterator first, std::list<Member>::iterator last) {
  const base::Time start = base::Clock::now();
  std::for_each(first, last, [](const Member& member) {
    if (member.child) ::kill(member.child->pid(), SIGTERM);
  });
  const auto is_awaited = [&](const Member& member) {
    return member.child && !member.child->Status() &&
           base::Clock::now() - kTimeToExit < base::After(start, member.drain_timeout);
  };
  while (std::any_of(first, last, is_awaited)) Relay(kStopStepTime);
  Relay({});
}

}  // namespace tensorferry::up
