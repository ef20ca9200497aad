#pragma once

#include <cstddef>
#include <functional>
#include <thread>

namespace tensorferry::base {

// Starts a thread that leaves the process's signals to the application's threads. `name` shows in
// ps and perf, and holds 15 bytes. Throws Exhausted when the system refuses.
std::thread StartThread(const char* name, std::function<void()> body);

// Throws Exhausted unless the system would start `count` more threads now. It is for threads that a
// library starts with no way to report a failure.
void RequireThreads(const char* name, int count);

// The cores that this thread may run on.
std::size_t UsableCores();

// A thread, and the core that it was on.
struct ThreadPlace {
  static ThreadPlace Here();
  // If the calling thread is on that core, moves it for good to the others that that thread may
  // use.
  void KeepAway() const;

  int thread = 0;
  int core = 0;
};

// Whether the process began with the calling thread.
bool IsFirstThread();

}  // namespace tensorferry::base
