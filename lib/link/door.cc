#include "link/door.h"

#include <fcntl.h>
#include <sys/socket.h>

#include <array>
#include <utility>

#include "base/log.h"

namespace tensorferry::link {
namespace {

// A peer takes three. The rest are a margin for whatever else the process opens meanwhile.
constexpr std::size_t kSpareDescriptors = 16;

bool HasSpareDescriptors(const base::Fd& any) {
  std::array<base::Fd, kSpareDescriptors> spares;
  for (base::Fd& spare : spares) {
    spare = base::Fd::Open([&] { return ::fcntl(any.get(), F_DUPFD_CLOEXEC, 0); });
    if (!spare) return false;
  }
  return true;
}

}  // namespace

Door::Door(base::Fd listener, Poller& poller)
    : listener_(std::move(listener)),
      watch_(poller, listener_.get(), false, [this] { Answer(); }) {}

// The answer is a hang-up. Whoever gets none knocks again, so nothing here needs a timer.
void Door::Answer() const {
  if (!HasSpareDescriptors(listener_)) {
    static base::RateLimit limit(std::chrono::seconds(10));
    if (limit.Allow()) {
      base::Log(LogLevel::kWarning,
                "new peers must wait: this process has fewer than {} file descriptors left. Raise "
                "RLIMIT_NOFILE (ulimit -n)",
                kSpareDescriptors);
    }
    return;
  }
  const auto accept = [&] { return ::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC); };
  while (base::Fd::Open(accept)) {
  }
}

Knock::Knock(base::Fd socket, Poller& poller, std::function<void()> on_answer)
    : socket_(std::move(socket)),
      watch_(poller, socket_.get(), false, [fd = socket_.get(), then = std::move(on_answer)] {
        char ignored = 0;
        if (::recv(fd, &ignored, 1, MSG_DONTWAIT) >= 0 || errno != EAGAIN) then();
      }) {}

}  // namespace tensorferry::link
