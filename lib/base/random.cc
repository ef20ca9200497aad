#include "base/random.h"

#include <sys/random.h>

#include <cerrno>

#include "base/check.h"

namespace tensorferry::base {

std::uint64_t RandomId() {
  std::uint64_t id = 0;
  while (id == 0) TF_CHECK(::getrandom(&id, sizeof id, 0) == sizeof id || errno == EINTR);
  return id;
}

}  // namespace tensorferry::base
