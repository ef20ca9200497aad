#pragma once

#include <atomic>

#include "endpoint/reporting/reporting.h"
#include "io/task_queues.h"
#include "transport/presence.h"

namespace tensorferry::internal {

// Gives a report to whoever connects to the endpoint's report socket, as `tensorferry top` does.
// It reads nothing from them. Destroy it once the task queues have finished.
class ReportServer {
 public:
  ReportServer(const ReportContext& context, transport::Presence& presence,
               io::TaskQueues& task_queues);

 private:
  void AnswerAll();

  const ReportContext& context_;
  const io::Fd listener_;
  std::atomic<bool> due_{false};
  const io::Poller::Watch watch_;
};

}  // namespace tensorferry::internal
