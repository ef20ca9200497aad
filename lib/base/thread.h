#pragma once

#include <functional>
#include <thread>

namespace tensorferry::base {

// Starts a thread that leaves the process's signals to the application's threads. `name` shows in
// ps and perf, and holds 15 bytes. Throws Exhausted when the system refuses.
std::thread StartThread(const char* name, std::function<void()> body);

}  // namespace tensorferry::base
