#include "transport/zmq/run_dir_keeper.h"

#include <utility>

#include "base/log.h"
#include "base/text.h"
#include "tensorferry/error.h"

namespace tensorferry::transport {
namespace {

constexpr Duration kCheckInterval = std::chrono::milliseconds(500);

}  // namespace

// It waits for a second check, so that whoever is deleting the directory can finish.
base::Time RunDirKeeper::Tick(base::Time now) {
  if (now < next_check_) return next_check_;
  if (found_missing_) Restore();
  found_missing_ = !presence_.IsIntact();
  return next_check_ = now + kCheckInterval;
}

void RunDirKeeper::Restore() {
  if (presence_.IsIntact()) return;
  const std::string name = base::Quote(presence_.self().name);
  const std::string path = base::Quote(presence_.run_dir().path());
  try {
    presence_.Restore(poller_,
                      [this](io::Fd listener) { local_router_.Rebind(std::move(listener)); });
    failure_.clear();
    base::Log(LogLevel::kWarning,
              "the files of {} in run_dir {} were deleted, and have been restored. If systemd did "
              "that at a logout, set RemoveIPC=no in logind.conf",
              name, path);
  } catch (const Error& error) {
    if (std::exchange(failure_, error.what()) == error.what()) return;
    base::Log(LogLevel::kError,
              "the files of {} in run_dir {} were deleted, and new peers cannot find it until they "
              "can be restored: {}",
              name, path, failure_);
  }
}

}  // namespace tensorferry::transport
