#include "up/supervisor.h"

#include <poll.h>
#include <sys/mman.h>
#include <sysexits.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>

#include "base/text.h"
#include "cli/stop.h"
#include "cli/system.h"
#include "cli/terminal.h"
#include "gateway/server.h"
#include "io/kernel_files.h"

namespace tensorferry::up {
namespace {

constexpr Duration kStepTime = std::chrono::milliseconds(250);
constexpr Duration kStopStepTime = std::chrono::milliseconds(10);
// The pause before a restart doubles, until the worker has lasted for kSteadyTime.
constexpr Duration kFirstPause = std::chrono::seconds(1);
constexpr Duration kLongestPause = std::chrono::seconds(30);
constexpr Duration kSteadyTime = std::chrono::seconds(30);
constexpr Duration kFileCheckInterval = std::chrono::seconds(1);
constexpr Duration kTimeToExit = std::chrono::seconds(5);

std::string ReadChecked(const std::string& file) {
  pipeline::Spec::Read(file);
  return io::ReadText(file);
}

// Not an io::Fd, since a forked child closes those.
int CopyOf(const std::string& text) {
  const int copy = ::memfd_create("pipelines", MFD_CLOEXEC);
  cli::Require(copy >= 0 && ::write(copy, text.data(), text.size()) == std::ssize(text),
               "copy the pipeline file");
  return copy;
}

}  // namespace

Supervisor::Supervisor(const std::string& file, const Options& options)
    : quiet_(options.quiet), file_(file), text_(ReadChecked(file)), copy_(CopyOf(text_)) {
  const std::string source = fmt::format("/proc/self/fd/{}", copy_);
  pipeline::Spec spec = pipeline::Spec::Read(file, source);
  spec.Localize();
  const auto add = [&](const std::string& name, std::vector<std::string> arguments,
                       Duration drain_timeout) {
    arguments.insert(arguments.begin() + 1, options.flags.begin(), options.flags.end());
    arguments.insert(arguments.end(),
                     {"--local", "--copy", source, file.starts_with('-') ? "./" + file : file});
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

Supervisor::~Supervisor() { ::close(copy_); }

void Supervisor::Start(Member& member) {
  member.child.emplace(member.arguments, copy_);
  member.started = base::Clock::now();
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
    if (const auto exit = member.child ? member.child->Status() : std::nullopt)
      OnExit(member, *exit);
  }
  CheckFile();
}

void Supervisor::OnExit(Member& member, const Child::Exit& exit) {
  for (int pass = 0; pass < 2; ++pass) Relay({});  // Its last lines, and its pipe's end.
  if (!ready_ || &member == &members_.front()) {
    throw cli::ProcessFailed(fmt::format("{} {}", member.name, exit.Describe()),
                             exit.status == EX_CONFIG ? EX_CONFIG : EXIT_FAILURE);
  }
  const base::Time now = base::Clock::now();
  const bool was_steady = now - member.started > kSteadyTime;
  member.pause =
      was_steady ? kFirstPause : std::clamp(2 * member.pause, kFirstPause, kLongestPause);
  member.restart_at = now + member.pause;
  member.child.reset();
  Show(member.name, fmt::format("{}, and will be started again in {} (restart {})", exit.Describe(),
                                base::FormatDuration(member.pause), ++member.restarts));
}

void Supervisor::CheckFile() {
  if (base::Clock::now() < next_file_check_) return;
  next_file_check_ = base::Clock::now() + kFileCheckInterval;
  const bool differs = io::ReadText(file_) != text_;
  if (!std::exchange(file_differs_, differs) && differs) {
    Show("up",
         fmt::format(
             "{} has changed. Every process keeps the file as it was, until `up` is started again",
             base::Quote(file_)));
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
