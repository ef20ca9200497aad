#include "unit/memory/fixture.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>

#include "base/random.h"
#include "io/kernel_files.h"

namespace tensorferry::memory {
namespace {

io::RunDir::Lease NewLease(const io::RunDir& dir) {
  return dir.Acquire(std::string(io::RunDir::kStemPrefix) + std::to_string(base::RandomId()))
      .value();
}

// Differs between neighbours, and is never what fresh memory holds.
int Pattern(const Slot& slot) {
  return static_cast<int>(reinterpret_cast<std::uintptr_t>(slot.data) % 251) + 1;
}

}  // namespace

Stager::Stager(const Config& config)
    : run_dir_(config),
      lease_(NewLease(run_dir_)),
      staging_(config, "test", run_dir_, lease_.stem(), [this](std::uint64_t id) {
        const base::MutexLock lock(mutex_);
        retired_.push_back(id);
      }) {}

std::shared_ptr<Slot> Stager::Put(std::uint64_t bytes, Tiers tiers) {
  auto slot = Within(std::chrono::seconds(60), bytes, tiers);
  std::memset(slot->data, Pattern(*slot), bytes);
  return slot;
}

Slots Stager::PutMany(int count, std::uint64_t bytes) {
  Slots slots(count);
  for (auto& slot : slots) slot = Put(bytes);
  return slots;
}

std::shared_ptr<Slot> Stager::Within(Duration wait, std::uint64_t bytes, Tiers tiers) {
  return staging_.Reserve({.bytes = bytes, .tiers = tiers, .deadline = base::Clock::now() + wait});
}

std::shared_ptr<Slot> Stager::Poll(std::uint64_t bytes) {
  std::shared_ptr<Slot> slot;
  EXPECT_TRUE(Eventually([&] {
    Thrown<Timeout>([&] { slot = Within(Duration(0), bytes); });
    return slot != nullptr;
  }));
  return slot;
}

std::uint64_t Stager::Spills(const std::string& reason) {
  return staging_.stats().spills_by_reason.at(reason);
}

std::vector<std::uint64_t> Stager::retired() const {
  const base::MutexLock lock(mutex_);
  return retired_;
}

bool Intact(const Slot& slot) {
  return std::to_integer<int>(slot.data[0]) == Pattern(slot) &&
         std::memcmp(slot.data, slot.data + 1, slot.size - 1) == 0;
}

std::shared_ptr<Segment> AsPeer(const Slot& slot) {
  return Segment::Adopt(io::Fd::Open([&] { return ::dup(slot.segment->fd()); }), slot.segment->id(),
                        slot.tier);
}

void SmallNode::SetUp() {
  REQUIRE_PRIVILEGE(testing::CanMount(), "mount a tmpfs");
  shm.MountTmpfs(64 * kMiB);
  spill.MountTmpfs(64 * kMiB);
  config.shm_dir = shm.path();
  config.spill_dir = spill.path();
}

}  // namespace tensorferry::memory
