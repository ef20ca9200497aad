// Makes threads sleep at random after the calls by which they talk to each other, as a busy machine
// does. An order of events that a test meets once in a thousand runs then comes up often.

#include <dlfcn.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <random>
#include <thread>

namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)
using Clock = std::chrono::steady_clock;

class Sleeper {
 public:
  // Sleeps for 0.1 to 25.6 ms, in one call of `rarity` times this thread's odds.
  void MaybeSleep(unsigned rarity) {
    if (random_() % (odds_ * rarity) != 0) return;
    // Tests must still end within their timeouts.
    if (slept_ > 60ms + (Clock::now() - born_) / 3) return;
    const auto time = 100us * (1 << (random_() % 9));
    slept_ += time;
    std::this_thread::sleep_for(time);
  }

 private:
  // Races need some threads to be slow while others are not.
  static constexpr std::array<std::uint64_t, 4> kOdds = {4, 12, 40, 400};

  Clock::time_point born_ = Clock::now();
  std::minstd_rand random_{static_cast<std::uint64_t>(born_.time_since_epoch().count())};
  std::uint64_t odds_ = kOdds.at(random_() % kOdds.size());
  Clock::duration slept_{};
};

// Each of the functions below takes up to six integers or pointers, which travel in registers.
using Word = std::intptr_t;
using Function = Word (*)(Word, Word, Word, Word, Word, Word);

Word AfterJitter(Word result, unsigned rarity) {
  [[gnu::tls_model("initial-exec")]] thread_local Sleeper sleeper;
  const int error = errno;
  sleeper.MaybeSleep(rarity);
  errno = error;
  return result;
}

}  // namespace

#define JITTER_AFTER(name, rarity)                                                                \
  [[gnu::visibility("default")]] Word Wrap_##name(Word, Word, Word, Word, Word, Word) asm(#name); \
  Word Wrap_##name(Word a, Word b, Word c, Word d, Word e, Word f) {                              \
    static const auto real = reinterpret_cast<Function>(::dlsym(RTLD_NEXT, #name));               \
    return AfterJitter(real(a, b, c, d, e, f), rarity);                                           \
  }

JITTER_AFTER(accept4, 1)
JITTER_AFTER(connect, 1)
JITTER_AFTER(epoll_wait, 1)
JITTER_AFTER(poll, 1)
JITTER_AFTER(ppoll, 1)
JITTER_AFTER(pthread_cond_clockwait, 1)
JITTER_AFTER(pthread_create, 1)
JITTER_AFTER(pthread_mutex_unlock, 12)
JITTER_AFTER(readv, 1)
JITTER_AFTER(recv, 1)
JITTER_AFTER(recvmsg, 1)
JITTER_AFTER(send, 1)
JITTER_AFTER(sendmsg, 1)
JITTER_AFTER(write, 1)
JITTER_AFTER(writev, 1)
