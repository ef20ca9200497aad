#include "transport/zmq/connect_gate.h"

#include <poll.h>
#include <sys/socket.h>

#include <atomic>
#include <utility>

#include "base/log.h"
#include "io/descriptor_limit.h"
#include "tensorferry/error.h"

namespace tensorferry::transport {
namespace {

// Its knock, its ZeroMQ connection and two handoff sockets.
constexpr std::size_t kDescriptorsPerPeer = 4;
// Only the side that dials has these.
constexpr std::size_t kDescriptorsOfMonitor = 2;
// For whatever else the process opens while a peer connects.
constexpr std::size_t kSpareDescriptors = 12;

constexpr std::size_t kAdmissionsPerTurn = 32;

// What the admitted peers of all this process's endpoints may still need.
struct PromisedDescriptors {
  std::atomic<std::size_t> count{0};
};

std::atomic<std::size_t>& Promised() { return base::PerProcess<PromisedDescriptors>().count; }

bool HasInput(const io::Fd& socket) {
  pollfd input{socket.get(), POLLIN, 0};
  int ready = 0;
  while ((ready = ::poll(&input, 1, 0)) < 0 && errno == EINTR) {
  }
  return ready > 0;
}

}  // namespace

ConnectGate::ConnectGate(io::Fd listener, io::Poller& poller)
    : poller_(poller),
      listener_(std::move(listener)),
      watch_(poller, listener_.get(), false, [this] { Answer(); }) {}

// Whoever gets no answer knocks again, so nothing here needs a timer.
void ConnectGate::Answer() {
  for (std::size_t count = 0; count < kAdmissionsPerTurn; ++count) {
    if (!HasInput(listener_)) return;
    const std::size_t needed = Promised() + kDescriptorsPerPeer + kSpareDescriptors;
    if (io::FreeDescriptors(needed) < needed) {
      static base::RateLimit limit(std::chrono::seconds(10));
      if (admissions_.empty() && limit.Allow()) {
        base::Log(LogLevel::kWarning,
                  "new peers must wait: this process has fewer than {} file descriptors left. "
                  "Raise RLIMIT_NOFILE (ulimit -n)",
                  needed);
      }
      return;
    }
    io::Fd socket =
        io::Fd::Open([&] { return ::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC); });
    if (!socket) return;
    const std::uint64_t number = ++last_admission_;
    admissions_.try_emplace(number, std::move(socket), poller_, [this, number] {
      admissions_.erase(number);
      watch_.MarkReady();
    });
  }
  watch_.MarkReady();
}

ConnectGate::Admission::Admission(io::Fd socket, io::Poller& poller,
                                  const std::function<void()>& on_hang_up)
    : socket_(std::move(socket)), watch_(poller, socket_.get(), false, [this, on_hang_up] {
        if (HasInput(socket_)) on_hang_up();
      }) {
  Promised() += kDescriptorsPerPeer;
  ::shutdown(socket_.get(), SHUT_WR);  // This is the answer.
}

ConnectGate::Admission::~Admission() { Promised() -= kDescriptorsPerPeer; }

// A ConnectGate that closes with the knock unanswered resets the connection.
ConnectRequest::ConnectRequest(io::Fd socket, io::Poller& poller,
                               std::function<void(bool)> on_answer)
    : socket_(std::move(socket)),
      watch_(poller, socket_.get(), false, [this, then = std::move(on_answer)] {
        if (answered_) return;
        char ignored = 0;
        const bool admitted = ::recv(socket_.get(), &ignored, 1, MSG_DONTWAIT) >= 0;
        answered_ = admitted || errno != EAGAIN;
        if (answered_) then(admitted);
      }) {}

void RequireDescriptorsToDial() {
  io::RequireDescriptors(Promised() + kDescriptorsPerPeer + kDescriptorsOfMonitor, "connect");
}

}  // namespace tensorferry::transport
