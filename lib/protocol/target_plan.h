#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "protocol/layout.h"
#include "protocol/payload.h"

namespace tensorferry::protocol {

// Dense host memory that the caller of a get lends for tensors, by their names. No two overlap,
// unless they are the very same. The caller waits until nobody else holds this.
using LentTargets = std::map<std::string, std::byte*, std::less<>>;

// Where a fetch puts each part of a payload: into lent targets, or into room of our own.
class TargetPlan {
 public:
  // All goes into the room.
  TargetPlan() = default;
  // Each target must have the size of its tensor.
  TargetPlan(const Layout& layout, std::shared_ptr<const LentTargets> targets);

  bool uses_lent_targets() const { return !lent_runs_.empty(); }
  // The room that a payload of `size` bytes needs.
  std::uint64_t RoomFor(std::uint64_t size) const;
  // The whole payload, with its tensors in the room as aligned as ever.
  Region Lay(Region room, std::uint64_t size) const;

 private:
  struct Run {
    std::uint64_t offset = 0;  // In the payload.
    std::uint64_t size = 0;
    std::byte* data = nullptr;

    auto operator<=>(const Run&) const = default;
  };

  // Visits the runs in order, with the place in the room of those that have no `data`. Returns the
  // end of the room.
  template <typename Visit>
  std::uint64_t ForEachRun(std::uint64_t size, const Visit& visit) const;

  std::vector<Run> lent_runs_;  // In order.
  std::shared_ptr<const LentTargets> targets_;
};

}  // namespace tensorferry::protocol
