#include "io/standard_streams.h"

#include <fcntl.h>
#include <unistd.h>

namespace tensorferry::io {

void ReserveStandardStreams() {
  for (int fd = 0; (fd = ::open("/", O_PATH | O_CLOEXEC)) >= 0;) {
    if (fd <= STDERR_FILENO) continue;
    ::close(fd);
    return;
  }
}

}  // namespace tensorferry::io
