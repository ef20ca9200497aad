#include "faults/fixture.h"

#include <algorithm>

#include "base/run_dir.h"

namespace tensorferry::testing {

Faults::Faults() { CanIsolate(); }

void Faults::Use(Path path) {
  if (path == Path::kFile) sending.paths = {Path::kFile, Path::kInline};
  if (path != Path::kInline) return;
  receiving = other_node.config();
  receiving.listen = kAnyPort;
}

void Faults::Shrink(std::uint64_t bytes) {
  node.shm.MountTmpfs(bytes);
  node.spill.MountTmpfs(bytes);
}

void Faults::SetPeerTimeout(Duration timeout) {
  sending.peer_timeout = receiving.peer_timeout = timeout;
}

std::vector<std::string> Faults::RunDirFiles() const {
  std::vector<std::string> files = base::RunDir(node.config()).List();
  std::sort(files.begin(), files.end());
  return files;
}

::testing::AssertionResult Drains(Worker& worker) { return worker.Reaches("arena_live_slots", 0); }

}  // namespace tensorferry::testing
