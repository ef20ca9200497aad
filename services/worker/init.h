#pragma once

namespace tensorferry::worker {

// For a process that is PID 1, as in a container. The kernel drops any signal that PID 1 has no
// handler for, and a program has none while it starts. This forks, and returns only in the child.
// The parent passes signals on to it, reaps orphans, and exits as the child does.
void ForkFromInit();

}  // namespace tensorferry::worker
