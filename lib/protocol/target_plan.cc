#include "protocol/target_plan.h"

#include <algorithm>
#include <set>
#include <unordered_map>
#include <utility>

#include "protocol/limits.h"

namespace tensorferry::protocol {

// Tied tensors count as one if they have the same target. Otherwise, bytes that two tensors share
// go into the room, and so do tensors that share a target.
TargetPlan::TargetPlan(const Layout& layout, std::shared_ptr<const LentTargets> targets) {
  std::set<Run> runs;
  std::unordered_map<std::byte*, std::size_t> uses;
  for (std::size_t i = 0; i < layout.size(); ++i) {
    const Layout::Item item = layout[i];
    const auto target = targets->find(item.name);
    std::byte* const data = target != targets->end() ? target->second : nullptr;
    if (item.nbytes != 0 && runs.insert({item.offset, item.nbytes, data}).second) ++uses[data];
  }
  std::uint64_t end = 0;
  for (auto next = runs.begin(); next != runs.end();) {
    const Run& run = *next++;
    const bool is_alone =
        end <= run.offset && (next == runs.end() || run.offset + run.size <= next->offset);
    if (is_alone && run.data != nullptr && uses[run.data] == 1) lent_runs_.push_back(run);
    end = std::max(end, run.offset + run.size);
  }
  if (uses_lent_targets()) targets_ = std::move(targets);
}

template <typename Visit>
std::uint64_t TargetPlan::ForEachRun(std::uint64_t size, const Visit& visit) const {
  std::uint64_t offset = 0;
  std::uint64_t place = 0;
  const auto use_room_until = [&](std::uint64_t end) {
    if (end == offset) return;
    place += (offset - place) % kTensorAlignment;
    visit(Run{offset, end - offset}, place);
    place += end - offset;
  };
  for (const Run& run : lent_runs_) {
    use_room_until(run.offset);
    visit(run, 0);
    offset = run.offset + run.size;
  }
  use_room_until(size);
  return place;
}

std::uint64_t TargetPlan::RoomFor(std::uint64_t size) const {
  return ForEachRun(size, [](const Run&, std::uint64_t) {});
}

Region TargetPlan::Lay(Region room, std::uint64_t size) const {
  if (!uses_lent_targets()) return room;
  std::vector<Region> runs;
  ForEachRun(size, [&](const Run& run, std::uint64_t place) {
    runs.push_back(run.data == nullptr
                       ? room.Part(place, run.size)
                       : Region{.data = run.data, .size = run.size, .origin = Origin::kCaller});
  });
  return Region::Join(runs);
}

}  // namespace tensorferry::protocol
