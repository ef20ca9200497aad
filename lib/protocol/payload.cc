#include "protocol/payload.h"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "protocol/limits.h"

namespace tensorferry::protocol {

struct JoinedRuns {
  std::vector<Region> runs;
  std::vector<std::uint64_t> starts;
};

std::shared_ptr<void> NewBlock(std::size_t bytes) {
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): the block and its count take one allocation
  return std::make_shared_for_overwrite<std::byte[]>(bytes);
}

std::byte* AlignedStart(void* block) {
  std::size_t room = kTensorAlignment;
  return static_cast<std::byte*>(std::align(kTensorAlignment, 0, block, room));
}

Region Region::OnHeap(std::uint64_t size) {
  if (size == 0) return {};
  std::shared_ptr<void> block = NewBlock(size + kTensorAlignment);
  std::byte* const data = AlignedStart(block.get());
  return {std::move(block), data, size};
}

Region Region::Join(Payload runs) {
  if (runs.size() == 1) return runs.front();
  const auto all = std::make_shared<JoinedRuns>(JoinedRuns{{runs.begin(), runs.end()}});
  std::uint64_t size = 0;
  for (const Region& run : runs) all->starts.push_back(std::exchange(size, size + run.size));
  const auto ours =
      std::ranges::find_if(runs, [](const Region& run) { return run.origin != Origin::kCaller; });
  const Region& first = ours != runs.end() ? *ours : runs.front();
  return {all, nullptr, size, first.kind, first.origin, first.slot, all.get()};
}

Payload Region::runs() const {
  return joined != nullptr ? Payload(joined->runs) : Payload(this, 1);
}

std::size_t Region::RunIndex(std::uint64_t offset) const {
  if (joined == nullptr) return 0;
  return std::ranges::upper_bound(joined->starts, offset) - joined->starts.begin() - 1;
}

Region Region::RunFrom(std::uint64_t offset, std::uint64_t most) const {
  if (joined == nullptr) return Part(offset, most);
  const std::size_t index = RunIndex(offset);
  const Region& run = joined->runs[index];
  const std::uint64_t within = offset - joined->starts[index];
  return run.Part(within, std::min(most, run.size - within));
}

Region Region::Contiguous(std::uint64_t offset, std::uint64_t count) const {
  if (Region run = RunFrom(offset, count); run.size == count) return run;
  Region copy = OnHeap(count);
  for (std::uint64_t done = 0; done < count;) {
    const Region run = RunFrom(offset + done, count - done);
    std::memcpy(copy.data + done, run.data, run.size);
    done += run.size;
  }
  return copy;
}

}  // namespace tensorferry::protocol
