#pragma once

#include <atomic>

#include "base/fd.h"
#include "link/poller.h"

namespace tensorferry::internal {

class Engine;

// Gives a report to each who connects to the endpoint's socket for that, such as `tensorferry top`.
// It reads nothing from them. Destroy it once the strands have finished.
class Window {
 public:
  explicit Window(Engine& engine);

 private:
  void AnswerAll();

  Engine& engine_;
  const base::Fd listener_;
  std::atomic<bool> due_{false};
  const link::Poller::Watch watch_;
};

}  // namespace tensorferry::internal
