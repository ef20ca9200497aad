#pragma once

#include <sys/types.h>

namespace tensorferry::diagnostics::soak {

// Ends a TCP connection of a child process that has part of a payload on its way. False if it has
// none, or if the system does not hand over a child's sockets (pidfd_getfd).
bool CutBusyConnection(pid_t child);

}  // namespace tensorferry::diagnostics::soak
