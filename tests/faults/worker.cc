// A Worker's process, and the calls into it.

#include "faults/worker.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <exception>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "faults/isolation.h"

namespace tensorferry::testing {
namespace {

// Longer than any wait inside a step, whose own error says more.
constexpr int kStepLimitMs = 150'000;

// What comes before a reply's bytes.
struct Outcome {
  bool has_failed = false;
  bool threw = false;
  std::optional<ErrorCode> code;
};

void WritePacket(int socket, const std::string& packet) {
  ::send(socket, packet.data(), packet.size(), MSG_NOSIGNAL);
}

// Empty once the other end has gone.
std::string ReadPacket(int socket) {
  std::string packet(16 * kKiB, '\0');
  const ssize_t size = TEMP_FAILURE_RETRY(::recv(socket, packet.data(), packet.size(), 0));
  packet.resize(std::max<ssize_t>(size, 0));
  return packet;
}

std::string DescribeEnd(int status) {
  return WIFSIGNALED(status) ? fmt::format("died of signal {}", WTERMSIG(status))
                             : fmt::format("exited with status {}", WEXITSTATUS(status));
}

}  // namespace

Worker::Worker(std::string name, const Config& config, const Place& place)
    : name_(std::move(name)), log_(io::Fd::Open([] { return ::memfd_create("log", 0); })) {
  std::array<int, 2> ends{};
  RequireCall(::socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()) == 0, "socketpair");
  socket_ = io::Fd::Open([&] { return ends[0]; });
  const int log = ::dup(log_.get());  // A child closes every io::Fd.
  ::fcntl(log, F_SETFL, O_APPEND);

  const auto start = [&](Self& self) {
    SetLogSink([log](LogLevel, std::string_view line) {
      ::dprintf(log, "%.*s\n", static_cast<int>(line.size()), line.data());
    });
    if (place.prepare) place.prepare();
    return self.endpoint.emplace(name_, config).address();
  };
  const auto fork = [&] { child_.emplace([&] { Serve(ends[1], start); }); };
  place.as_pid_one ? InNewPidNamespace(fork) : fork();
  ::close(ends[1]);
  ::close(log);
  address_ = AwaitReply();
}

Worker::~Worker() {
  if (pid() != 0) Kill();
  if (::testing::Test::HasFailure() || std::uncaught_exceptions() > 0) {
    fmt::print("The log of {}:\n{}", name_, Log());
  }
}

void Worker::Serve(int socket, const std::function<std::string(Self&)>& start) {
  Self self;
  for (auto step = start;;) {
    Outcome outcome;
    std::string bytes;
    try {
      bytes = step(self);
    } catch (const std::exception& error) {
      outcome.threw = true;
      if (const auto* ours = dynamic_cast<const Error*>(&error)) outcome.code = ours->code();
      bytes = error.what();
    }
    outcome.has_failed = ::testing::Test::HasFailure();
    std::fflush(stdout);
    WritePacket(socket, ToBytes(outcome) + bytes);

    const std::string call = ReadPacket(socket);
    if (call.empty()) return;
    step = [call](Self& own) { return FromBytes<Thunk>(call)(own, call.substr(sizeof(Thunk))); };
  }
}

std::string Worker::Call(Thunk thunk, const std::string& closure) {
  WritePacket(socket_.get(), ToBytes(thunk) + closure);
  return AwaitReply();
}

std::string Worker::AwaitReply() {
  pollfd reply{.fd = socket_.get(), .events = POLLIN};
  if (::poll(&reply, 1, kStepLimitMs) != 1) throw std::runtime_error(name_ + " hangs in a step");
  const std::string packet = ReadPacket(socket_.get());
  if (packet.empty()) throw std::runtime_error(name_ + " " + DescribeEnd(child_->Wait()));

  const auto outcome = FromBytes<Outcome>(packet);
  std::string bytes = packet.substr(sizeof outcome);
  if (outcome.has_failed && !::testing::Test::HasFailure()) {
    ADD_FAILURE() << "the failure above was in " << name_;
  }
  if (outcome.code) Error(*outcome.code, bytes).Raise();
  if (outcome.threw) throw std::runtime_error(name_ + " threw: " + bytes);
  return bytes;
}

std::string Worker::Log() const {
  std::string text;
  std::getline(std::ifstream(fmt::format("/proc/self/fd/{}", log_.get())), text, '\0');
  return text;
}

int Worker::Logged(std::initializer_list<std::string_view> parts) const {
  int count = 0;
  std::istringstream lines(Log());
  for (std::string line; std::getline(lines, line);) {
    const auto is_in_line = [&](auto part) { return line.find(part) != std::string::npos; };
    count += std::all_of(parts.begin(), parts.end(), is_in_line) ? 1 : 0;
  }
  return count;
}

void Worker::Stop() {
  child_->Signal(SIGSTOP);
  const int status = child_->Wait();
  EXPECT_TRUE(WIFSTOPPED(status)) << name_ << " " << DescribeEnd(status);
}

void Worker::Continue() { child_->Signal(SIGCONT); }

void Worker::Kill(int signal) {
  child_->Signal(signal);
  const int status = child_->Wait();
  EXPECT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == signal)
      << name_ << " " << DescribeEnd(status);
}

void Worker::Exit() {
  socket_.Reset();
  const int status = child_->Wait();
  EXPECT_EQ(status, 0) << name_ << " " << DescribeEnd(status);
}

}  // namespace tensorferry::testing
