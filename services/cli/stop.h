#pragma once

#include <stdexcept>

#include "tensorferry/config.h"

namespace tensorferry::cli {

// A signal ended the command before its work was done.
class Stopped : public std::runtime_error {
 public:
  Stopped();

  // The exit status, as a shell would give it: 128 plus the signal's number.
  int status() const { return status_; }

 private:
  int status_;
};

// From now on, SIGINT, SIGTERM or SIGHUP asks the command to stop. A SIGINT or SIGTERM that comes a
// second or more later ends the process. A SIGHUP that is ignored, as under nohup, stays so.
void CatchStopSignals();
// Undoes that. It may be called between fork and exec.
void ReleaseStopSignals();

bool StopRequested();
void ThrowIfStopRequested();

// Waits for at most `time`. Returns StopRequested().
bool AwaitStop(Duration time);

// Waits until `fd` is readable or closed. False if a stop has been requested instead.
bool AwaitReadable(int fd);

}  // namespace tensorferry::cli
