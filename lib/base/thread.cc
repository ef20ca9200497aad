#include "base/thread.h"

#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <exception>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "base/fork.h"
#include "base/mutex.h"
#include "tensorferry/error.h"

namespace tensorferry::base {
namespace {

// A new thread starts with its creator's mask.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGPROF}) {
      sigdelset(&blocked, fault);
    }
    pthread_sigmask(SIG_BLOCK, &blocked, &before_);
  }
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;

 private:
  sigset_t before_{};
};

}  // namespace

std::thread StartThread(const char* name, std::function<void()> body) {
  const SignalsBlocked blocked;
  try {
    return std::thread([name, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      body();
    });
  } catch (const std::system_error& error) {
    throw Exhausted(std::string("cannot start the thread ") + name + ": " + error.what());
  }
}

void RequireThreads(const char* name, int count) {
  Mutex mutex;  // Guards `ids`, and keeps each thread alive until all have started.
  std::vector<pid_t> ids;
  std::vector<std::thread> threads;
  threads.reserve(count);
  std::exception_ptr failure;
  try {
    const MutexLock all_at_once(mutex);
    for (int i = 0; i < count; ++i) {
      threads.push_back(StartThread(name, [&] {
        const MutexLock lock(mutex);
        ids.push_back(static_cast<pid_t>(::syscall(SYS_gettid)));
      }));
    }
  } catch (...) {
    failure = std::current_exception();
  }
  for (std::thread& thread : threads) thread.join();
  // A thread counts against the limits for a moment after it has been joined.
  const Time deadline = Clock::now() + std::chrono::seconds(1);
  for (const pid_t id : ids) {
    while (::syscall(SYS_tgkill, ::getpid(), id, 0) == 0 && Clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
  if (failure) std::rethrow_exception(failure);
}

std::size_t UsableCores() {
  cpu_set_t cores;
  return ::sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : CPU_SETSIZE;
}

ThreadPlace ThreadPlace::Here() { return {::gettid(), ::sched_getcpu()}; }

void ThreadPlace::KeepAway() const {
  cpu_set_t others;
  if (core < 0 || ::sched_getcpu() != core ||
      ::sched_getaffinity(thread, sizeof others, &others) != 0)
    return;
  CPU_CLR(core, &others);
  ::sched_setaffinity(0, sizeof others, &others);  // It fails if there is no other.
}

bool IsFirstThread() {
  struct Known {
    ForkStamp fork_stamp;
    bool is_first = ::gettid() == ::getpid();
  };
  thread_local Known known;
  if (known.fork_stamp.inherited()) known = {};
  return known.is_first;
}

}  // namespace tensorferry::base
