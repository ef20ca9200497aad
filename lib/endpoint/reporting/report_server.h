#pragma once

#include <atomic>

#include "io/fd.h"
#include "io/poller.h"

namespace tensorferry::internal {

class Engine;

// Gives a report to each who connects to the endpoint's socket for that, such as `tensorferry top`.
// It reads nothing from them. Destroy it once the task_queues have finished.
class ReportServer {
 public:
  explicit ReportServer(Engine& engine);

 private:
  void AnswerAll();

  Engine& engine_;
  const io::Fd listener_;
  std::atomic<bool> due_{false};
  const io::Poller::Watch watch_;
};

}  // namespace tensorferry::internal
