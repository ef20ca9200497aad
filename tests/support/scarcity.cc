#include "support/scarcity.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>

#include "base/random.h"
#include "support/child.h"

namespace tensorferry::testing {

std::uint64_t LockedBytes() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmLck:") {
  }
  std::uint64_t kibibytes = 0;
  RequireCall(static_cast<bool>(status >> kibibytes), "read VmLck");
  return kibibytes * 1024;
}

void LimitLocking(std::uint64_t bytes, const std::string& dir) {
  constexpr uid_t kNobody = 65534;
  const rlimit limit{bytes, bytes};
  RequireCall(::setrlimit(RLIMIT_MEMLOCK, &limit) == 0, "setrlimit");
  if (::geteuid() != 0) return;
  RequireCall(::chown(dir.c_str(), kNobody, kNobody) == 0 && ::setuid(kNobody) == 0, "setuid");
}

Hog::Hog(const std::string& dir)
    : file_(io::Fd::Open([&] { return ::open(dir.c_str(), O_TMPFILE | O_RDWR, S_IRWXU); })) {
  RequireCall(static_cast<bool>(file_), "open a temporary file");
  for (off_t size = 0, step = 1 << 20; step >= ::getpagesize(); step /= 2) {
    while (::fallocate(file_.get(), 0, size, step) == 0) size += step;
  }
}

MemoryCgroup::MemoryCgroup(std::uint64_t limit_bytes) {
  std::string memberships;
  std::getline(std::ifstream("/proc/self/cgroup"), memberships, '\0');
  const bool v1 = memberships.find(":memory:") != std::string::npos;
  const std::string key = v1 ? ":memory:" : "0::";
  const std::size_t start = memberships.find(key) + key.size();
  dir_ = std::string(v1 ? "/sys/fs/cgroup/memory" : "/sys/fs/cgroup") +
         memberships.substr(start, memberships.find('\n', start) - start) + "/tensorferry-test-" +
         std::to_string(base::RandomId());
  made_ = ::mkdir(dir_.c_str(), S_IRWXU) == 0 &&
          Write(v1 ? "/memory.limit_in_bytes" : "/memory.max", limit_bytes);
}

MemoryCgroup::~MemoryCgroup() { ::rmdir(dir_.c_str()); }

void MemoryCgroup::Join() const { RequireCall(Write("/cgroup.procs", 0), "join a cgroup"); }

bool MemoryCgroup::Write(const char* file, std::uint64_t value) const {
  return static_cast<bool>(std::ofstream(dir_ + file) << value << std::flush);
}

}  // namespace tensorferry::testing
