// Usage: small_messages STEPS MESSAGES
//
// Messages of 128 B between two endpoints, for instructions.sh to count. In each step one side
// sends that many, each of its own request, and the other answers each. One message makes it a
// round trip.

#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <string>
#include <thread>
#include <vector>

#include "tensorferry/tensorferry.h"

namespace {

namespace tf = tensorferry;

// About how much callgrind slows a program.
constexpr std::int64_t kSlowdown = 50;

timespec Scaled(const timespec& time, std::int64_t times, std::int64_t over) {
  const std::int64_t nanoseconds = (time.tv_sec * std::nano::den + time.tv_nsec) * times / over;
  return {nanoseconds / std::nano::den, nanoseconds % std::nano::den};
}

struct Talk {
  int steps = 0;
  std::vector<tf::SendOptions> requests;
};

}  // namespace

// The clock runs as much slower. Otherwise timers would fire far more often for each message than
// they really do, and no message would follow another closely enough to share its frame.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's names are reserved.
extern "C" [[gnu::visibility("default")]] int clock_gettime(clockid_t clock,
                                                            timespec* time) noexcept {
  const auto result = ::syscall(SYS_clock_gettime, clock, time);
  if (clock == CLOCK_MONOTONIC) *time = Scaled(*time, 1, kSlowdown);
  return static_cast<int>(result);
}

extern "C" [[gnu::visibility("default")]] int timerfd_settime(int fd, int flags,
                                                              const itimerspec* when,
                                                              itimerspec* old) noexcept {
  const itimerspec real{.it_value = Scaled(when->it_value, kSlowdown, 1)};
  return static_cast<int>(::syscall(SYS_timerfd_settime, fd, flags, &real, old));
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

// Callgrind finds this by its name.
extern "C" [[gnu::noinline]] void CountedTalk(tf::Endpoint& self, const tf::Target& peer,
                                              bool leads, const Talk& talk) {
  const std::vector<std::byte> bytes(128);
  const std::vector<tf::TensorRef> tensors = {{"codes", bytes.data(), tf::kInt32, {32}}};
  const tf::RecvOptions any;
  for (int step = 0; step < talk.steps; ++step) {
    for (const tf::SendOptions& request : talk.requests) {
      if (!leads) self.Recv(any);
      self.Send(peer, tensors, request);
    }
    for (std::size_t i = 0; leads && i < talk.requests.size(); ++i) self.Recv(any);
  }
}

int main(int argc, char** argv) try {
  if (argc != 3) throw tf::InvalidArgument("usage: small_messages STEPS MESSAGES");
  Talk talk{std::stoi(argv[1])};
  for (int i = std::stoi(argv[2]); i > 0; --i)
    talk.requests.push_back({"6f1c2a9e-3b7d-4c58-9e21-d04a7f5b" + std::to_string(1000 + i)});
  tf::Endpoint leader;
  tf::Endpoint follower;
  const std::jthread following([&] { CountedTalk(follower, leader.name(), false, talk); });
  CountedTalk(leader, follower.name(), true, talk);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
