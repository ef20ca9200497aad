#include "endpoint/peers/route.h"

#include <cerrno>

#include "base/text.h"
#include "protocol/limits.h"

namespace tensorferry::internal {

Route Route::Between(const protocol::Profile& self, const protocol::Profile& peer,
                     int handoff_error) {
  Route route{.paths = self.paths & peer.paths, .checksum = self.checksum || peer.checksum};
  if (!route.paths.Has(Path::kShm)) {
    route.reason = "forbidden";
    route.detail = self.paths.Has(Path::kShm) ? "its `paths` setting forbids shm"
                                              : "the `paths` setting here forbids shm";
  }
  if (handoff_error == ENOENT) {
    route.reason = "remote";
    route.detail = "it does not share this run_dir";
  } else if (handoff_error != 0) {
    route.reason = "handoff_failed";
    route.detail = "its handoff socket gave " + base::FormatErrno(handoff_error);
  }
  if (handoff_error != 0) route.paths = route.paths & protocol::PathSet().With(Path::kInline);
  return route;
}

std::optional<Path> Route::best() const {
  for (const Path path : {Path::kShm, Path::kFile, Path::kInline}) {
    if (paths.Has(path)) return path;
  }
  return std::nullopt;
}

memory::Tiers Route::Tiers() const {
  return {.arena = best() == Path::kShm || best() == Path::kInline,
          .spill = PathFrom(memory::Tier::kSpill).has_value(),
          .heap = paths.Has(Path::kInline)};
}

std::optional<Path> Route::PathFrom(memory::Tier tier) const {
  if (tier == memory::Tier::kArena && paths.Has(Path::kShm)) return Path::kShm;
  if (tier == memory::Tier::kSpill && paths.Has(Path::kFile)) return Path::kFile;
  if (paths.Has(Path::kInline)) return Path::kInline;
  return std::nullopt;
}

bool Route::Embeds(std::uint64_t size, std::uint64_t waiting) const {
  // An embedded payload waits on the receiver's heap, where no memory limit is watched. So a
  // backlog of them is staged like any other.
  constexpr std::uint64_t kMaxBacklogBytes = 16 * kMiB;
  return size == 0 || (size <= protocol::kMaxEmbeddedBytes && size * waiting < kMaxBacklogBytes &&
                       paths.Has(Path::kInline));
}

}  // namespace tensorferry::internal
