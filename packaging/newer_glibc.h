// What the code uses of releases of glibc after 2.28. A wheel's build includes this in every file.
// Each function is the host's, if the host has it.

#pragma once

#include <pthread.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define SYS_pidfd_open 434
#define SYS_pidfd_getfd 438

inline pid_t gettid() { return static_cast<pid_t>(syscall(SYS_gettid)); }

inline int getcpu(unsigned* core, unsigned* node) {
  return static_cast<int>(syscall(SYS_getcpu, core, node, nullptr));
}

namespace host_glibc {

[[gnu::weak]] const char* ErrorName(int) asm("strerrorname_np");
[[gnu::weak]] const char* SignalName(int) asm("sigabbrev_np");
[[gnu::weak]] const char* SignalText(int) asm("sigdescr_np");
[[gnu::weak]] int Wait(pthread_cond_t*, pthread_mutex_t*, clockid_t,
                       const timespec*) asm("pthread_cond_clockwait");
[[gnu::weak]] int Lock(pthread_mutex_t*, clockid_t, const timespec*) asm("pthread_mutex_clocklock");

inline timespec OnWallClock(clockid_t clock, const timespec& time) {
  constexpr long kSecond = 1'000'000'000;
  timespec now, wall;
  clock_gettime(clock, &now);
  clock_gettime(CLOCK_REALTIME, &wall);
  const long nanoseconds = wall.tv_nsec + time.tv_nsec - now.tv_nsec + kSecond;
  return {wall.tv_sec + time.tv_sec - now.tv_sec - 1 + nanoseconds / kSecond,
          nanoseconds % kSecond};
}

}  // namespace host_glibc

inline const char* strerrorname_np(int error) {
  return host_glibc::ErrorName ? host_glibc::ErrorName(error) : nullptr;
}

inline const char* sigabbrev_np(int signal) {
  return host_glibc::SignalName ? host_glibc::SignalName(signal) : nullptr;
}

inline const char* sigdescr_np(int signal) {
  return host_glibc::SignalText ? host_glibc::SignalText(signal) : nullptr;
}

// Without these two, libstdc++ times every wait by the wall clock, and its conversion overflows: a
// wait until time_point::max() spins, with its mutex held.
#define _GLIBCXX_USE_PTHREAD_COND_CLOCKWAIT 1
#define _GLIBCXX_USE_PTHREAD_MUTEX_CLOCKLOCK 1

inline int pthread_cond_clockwait(pthread_cond_t* condition, pthread_mutex_t* mutex,
                                  clockid_t clock, const timespec* until) {
  if (host_glibc::Wait) return host_glibc::Wait(condition, mutex, clock, until);
  const timespec wall = host_glibc::OnWallClock(clock, *until);
  return pthread_cond_timedwait(condition, mutex, &wall);
}

inline int pthread_mutex_clocklock(pthread_mutex_t* mutex, clockid_t clock, const timespec* until) {
  if (host_glibc::Lock) return host_glibc::Lock(mutex, clock, until);
  const timespec wall = host_glibc::OnWallClock(clock, *until);
  return pthread_mutex_timedlock(mutex, &wall);
}
