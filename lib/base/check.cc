#include "base/check.h"

#include <fmt/core.h>

#include <cstdlib>

#include "base/stderr_writer.h"

namespace tensorferry::base {

void CheckFailed(const char* condition, const char* file, int line) {
  FlushStderr();  // This makes room in the queue.
  WriteToStderr(
      fmt::format("tensorferry: internal check failed at {}:{}: {}\n", file, line, condition));
  FlushStderr();
  std::abort();
}

}  // namespace tensorferry::base
