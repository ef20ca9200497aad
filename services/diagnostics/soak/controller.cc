#include "diagnostics/soak/controller.h"

#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <utility>

#include "base/random.h"
#include "base/text.h"
#include "diagnostics/soak/cutting.h"
#include "diagnostics/soak/traffic.h"

namespace tensorferry::diagnostics::soak {
namespace {

// No call of a process waits for more than a few seconds.
constexpr Duration kHang = std::chrono::seconds(90);

io::Fd NewSharedFile() {
  io::Fd file = io::Fd::Open([] { return ::memfd_create("soak", MFD_CLOEXEC); });
  cli::Require(file && ::ftruncate(file.get(), sizeof(SharedState)) == 0, "make shared memory");
  return file;
}

}  // namespace

Controller::Controller(Config config, std::size_t process_count, std::uint64_t max_bytes,
                       std::string remote_netns)
    : config_(std::move(config)),
      remote_netns_(std::move(remote_netns)),
      remote_run_dir_(config_.shm_dir),
      shared_file_(NewSharedFile()),
      mapping_(shared_file_, sizeof(SharedState), PROT_READ | PROT_WRITE, "shared memory"),
      shared_(*reinterpret_cast<SharedState*>(mapping_.bytes().data())),
      processes_(process_count),
      random_(base::RandomId()) {
  shared_.process_count = process_count;
  shared_.max_bytes = max_bytes;
  for (std::size_t rank = 0; rank < process_count; ++rank) Start(rank);
}

Controller::~Controller() {
  for (const Process& process : processes_) {
    if (process.child) process.child->Signal(SIGKILL);
  }
}

void Controller::Start(std::size_t rank) {
  Config config = config_;
  const bool is_remote = shared_.IsRemote(rank);
  if (is_remote) config.run_dir = remote_run_dir_.path();
  shared_.processes[rank].port = 0;
  shared_.processes[rank].host = ++starts_;
  config.listen = LoopbackAddress(is_remote, starts_, 0);
  config.tcp_listen.clear();
  if (rank % 2 == 1) config.on_full = OnFull::kWait;
  if (rank % 4 == 1) config.checksum = true;
  if (rank % 4 == 2) config.inbox_max = std::min(config.inbox_max, kMiB);
  const base::Time now = base::Clock::now();
  for (auto& streams : shared_.processes[rank].seen) {
    for (LastSerial& last : streams) last.Set(0, 0);
  }
  const std::string shared = fmt::format("/proc/{}/fd/{}", ::getpid(), shared_file_.get());
  std::vector arguments{shared, std::to_string(rank)};
  if (is_remote && !remote_netns_.empty()) arguments.push_back("--netns=" + remote_netns_);
  processes_[rank] = {.child = std::make_unique<Subprocess>(kProcessCommand, config, arguments),
                      .sender = {.seen = now},
                      .receiver = {.seen = now}};
}

void Controller::InjectFault() {
  owes_cut_ = true;
  if (random_() % 3 != 0) {
    const std::size_t rank = 1 + random_() % (processes_.size() - 1);
    Watch();  // A kill must not hide a crash.
    processes_[rank].child->Signal(SIGKILL);
    processes_[rank].child.reset();
    Start(rank);
    ++kills_;
    return;
  }
  // Half of the stops last longer than peer_timeout.
  Process& process = processes_[random_() % processes_.size()];
  process.child->Signal(SIGSTOP);
  process.resume_at =
      base::Clock::now() + config_.peer_timeout * static_cast<int>(random_() % 200) / 100;
  ++stops_;
}

void Controller::StopFirstProcess() {
  processes_[0].child->Signal(SIGSTOP);
  processes_[0].resume_at = base::Clock::now() + 2 * config_.peer_timeout;
  ++stops_;
}

void Controller::Watch() {
  const base::Time now = base::Clock::now();
  if (owes_cut_ && shared_.pause == 0 && CutBusyConnection(processes_.back().child->pid())) {
    owes_cut_ = false;
    ++cuts_;
  }
  for (std::size_t rank = 0; rank < processes_.size(); ++rank) {
    Process& process = processes_[rank];
    if (now >= process.resume_at) {
      process.child->Signal(SIGCONT);
      process.resume_at = base::kNever;
    }
    if (process.child->control().closed()) {
      process.child->Finish();
      throw Violation(ProcessName(rank) + " ended by itself");
    }
    const auto check_progress = [&](Progress& progress, std::uint64_t steps, const char* thread) {
      if (steps != progress.steps || process.resume_at != base::kNever) progress = {steps, now};
      if (now - progress.seen < kHang) return;
      throw Violation(fmt::format("the {} of {} has hung for {}", thread, ProcessName(rank),
                                  base::FormatDuration(kHang)));
    };
    check_progress(process.sender, shared_.processes[rank].sender_steps, "sender");
    check_progress(process.receiver, shared_.processes[rank].receiver_steps, "receiver");
  }
}

void Controller::BeginPause() {
  shared_.pause = ++pauses_;
  pause_began_ = base::Clock::now();
}

std::string Controller::MissingAt(std::size_t rank) const {
  std::string missing;
  const ProcessState& receiver = shared_.processes[rank];
  for (std::size_t from = 0; from < processes_.size(); ++from) {
    for (std::size_t stream = 0; stream < kStreams; ++stream) {
      const LastSerial& sent = shared_.processes[from].sent[rank][stream];
      const LastSerial& seen = receiver.seen[from][stream];
      // All may have gone to the process that had the receiver's rank before.
      const bool whole = seen.started == sent.started ? seen.serial == sent.serial
                                                      : sent.started < receiver.started;
      if (whole) continue;
      missing +=
          fmt::format(" {} has a silent gap before send {} of {} from {};", ProcessName(rank),
                      sent.serial.load(), StreamName(stream), ProcessName(from));
    }
  }
  return missing;
}

bool Controller::IsQuiescent() const {
  std::string left;
  for (std::size_t rank = 0; rank < processes_.size(); ++rank) {
    const ProcessState& shown = shared_.processes[rank];
    if (shown.reported_for != pauses_)
      left += fmt::format(" {} has not stopped;", ProcessName(rank));
    left += MissingAt(rank);
    for (std::size_t i = kFirstLeakMetric; i < kMetrics.size(); ++i) {
      const double value = shown.metrics[i];
      if (value != 0)
        left += fmt::format(" {} has {} = {};", ProcessName(rank), kMetrics[i], value);
    }
  }
  if (left.empty() || base::Clock::now() - pause_began_ < kHang) return left.empty();
  left.pop_back();
  throw Violation(fmt::format("a leak or a loss: {} after the traffic stopped,{}",
                              base::FormatDuration(kHang), left));
}

Controller::Footprint Controller::FirstProcessFootprint() const {
  return {shared_.processes[0].resident_bytes, shared_.processes[0].descriptors};
}

void Controller::Finish() {
  for (Process& process : processes_) process.child->Finish();
}

}  // namespace tensorferry::diagnostics::soak
