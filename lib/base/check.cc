#include "base/check.h"

#include <cstdio>
#include <cstdlib>

namespace tensorferry::base {

void CheckFailed(const char* condition, const char* file, int line) {
  std::fprintf(stderr, "tensorferry: internal check failed at %s:%d: %s\n", file, line, condition);
  std::abort();
}

}  // namespace tensorferry::base
