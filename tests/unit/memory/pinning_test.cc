#include <sys/mman.h>

#include <unistd.h>

#include <algorithm>
#include <future>

#include "device/registration.h"
#include "memory/pinning/pinner.h"
#include "unit/memory/fixture.h"

namespace tensorferry::memory {
namespace {

// What a driver has registered. Like a real one, it rejects overlaps and unknown ranges.
struct FakeDriver {
  struct Entry {
    std::size_t size;
    bool read_only;
  };

  void Install();

  std::map<std::byte*, Entry> registered;
  std::function<bool()> accept = [] { return true; };
};

class FakeRegistrar : public Registrar {
 public:
  explicit FakeRegistrar(FakeDriver& driver) : driver_(driver) {}

  std::optional<std::string> Register(Pages pages, bool read_only) override {
    if (!driver_.accept()) return "REFUSED (2)";
    for (const auto& [start, entry] : driver_.registered) {
      EXPECT_TRUE(start + entry.size <= pages.data() || pages.data() + pages.size() <= start);
    }
    driver_.registered[pages.data()] = {pages.size(), read_only};
    return std::nullopt;
  }

  void Unregister(Pages pages) override {
    EXPECT_EQ(driver_.registered.at(pages.data()).size, pages.size());
    EXPECT_EQ(::msync(pages.data(), pages.size(), MS_ASYNC), 0) << "it is no longer mapped";
    driver_.registered.erase(pages.data());
  }

 private:
  FakeDriver& driver_;
};

void FakeDriver::Install() {
  Pinner::Get().StartRegistering(std::make_unique<FakeRegistrar>(*this));
}

Pages Registered(const std::byte* address) {
  const HostSpan span = Pinner::Get().SpanAt(address);
  return span.use ? Pages(span.registered, span.size) : Pages();
}

Stats PinStats() {
  Stats stats;
  Pinner::Get().Report(stats);
  return stats;
}

bool AllResident(Pages pages) {
  std::vector<unsigned char> states(pages.size() / PageSize());
  return ::mincore(pages.data(), pages.size(), states.data()) == 0 &&
         std::all_of(states.begin(), states.end(), [](unsigned char state) { return state & 1U; });
}

Pages MapPages(std::size_t count, int protection = PROT_READ | PROT_WRITE) {
  void* data = ::mmap(nullptr, count * PageSize(), protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return {static_cast<std::byte*>(data), count * PageSize()};
}

Pages Slice(Pages pages, std::size_t first, std::size_t end) {
  return pages.subspan(first * PageSize(), (end - first) * PageSize());
}

// Each test runs in a child, since pinning is process-wide and warns once.
class PinningTest : public ::testing::Test {
 protected:
  PinningTest() { config.arena_segment = kMiB; }

  // Becomes an ordinary user who may lock `bytes`.
  void LimitLocking(std::uint64_t bytes) {
    config.spill_max = 0;
    testing::LimitLocking(bytes, config.shm_dir);
  }

  testing::Sandbox sandbox;
  Config config = sandbox.config();
  FakeDriver driver;
};

TEST_F(PinningTest, OwnAndPeersSegmentsShareOneBudgetAndGiveItBack) {
  config.pin_max = 5 * kMiB;
  InChild([&] {
    const Warnings warnings;
    Stager stager(config);
    auto slot = stager.Put(2 * kMiB);
    const auto spilled = stager.Put(kMiB, {.arena = false});
    const auto peers_spill = AsPeer(*spilled);
    auto peers = AsPeer(*slot);
    stager->PinPeerSegment(peers_spill);
    stager->PinPeerSegment(peers);
    ASSERT_TRUE(Eventually([&] { return stager->stats().mlocked_bytes == 4 * kMiB; }));
    const std::map<std::string, std::uint64_t> owners = {
        {"own", 2 * kMiB}, {"peer", 2 * kMiB}, {"user", 0}};
    EXPECT_TRUE(Eventually([&] { return stager->stats().pinned_bytes_by_owner == owners; }));

    const Slots unpinned = {stager.Within(std::chrono::seconds(60), 2 * kMiB),
                            stager.Put(2 * kMiB)};
    EXPECT_TRUE(AllResident({unpinned[0]->data, 2 * kMiB}));
    EXPECT_EQ(LockedBytes(), 4 * kMiB);
    EXPECT_EQ(stager->stats().pin_failures_by_reason.at("budget"), 2U);
    EXPECT_EQ(warnings.Count(), 1);
    EXPECT_EQ(warnings.Count({"2 MiB", "pin.max (5 MiB)"}), 1);

    stager->Close();
    slot.reset();
    peers.reset();
    EXPECT_TRUE(Eventually([] { return LockedBytes() == 0 && PinStats().mlocked_bytes == 0; }));
  });
}

TEST_F(PinningTest, ARefusedLockWarnsOnceAndStillRegisters) {
  for (const std::uint64_t limit : {0 * kMiB, kMiB}) {
    InChild([&] {
      LimitLocking(limit);
      const Warnings warnings;
      Stager stager(config);
      const Slots held = stager.PutMany(2, 2 * kMiB);
      EXPECT_EQ(LockedBytes(), 0U);
      EXPECT_EQ(stager->stats().pinned_bytes_by_owner.at("own"), 0U);
      EXPECT_EQ(stager->stats().pin_failures_by_reason.at("mlock"), 2U);
      EXPECT_EQ(warnings.Count(), 1);
      EXPECT_EQ(warnings.Count({limit == 0 ? "EPERM" : "ENOMEM", "2 MiB", "RLIMIT_MEMLOCK"}), 1);
      driver.Install();
      EXPECT_EQ(stager->stats().pinned_bytes_by_owner.at("own"), 4 * kMiB);
    });
  }
}

TEST_F(PinningTest, TheLimitIsNotBlamedForAnUnmappedRange) {
  InChild([] {
    const Warnings warnings;
    const Pages pages = MapPages(4);
    ::munmap(Slice(pages, 2, 3).data(), PageSize());
    const PinnedRange pin({.range = pages});
    EXPECT_FALSE(pin.locked());
    EXPECT_EQ(LockedBytes(), 0U);
    EXPECT_EQ(warnings.Count({"ENOMEM"}), 1);
    EXPECT_EQ(warnings.Count({"RLIMIT_MEMLOCK"}), 0);
  });
}

TEST_F(PinningTest, RegistrationUsesASecondMappingThatTakesNoLockedMemory) {
  InChild([&] {
    LimitLocking(4 * kMiB);
    Stager stager(config);
    Slots slots = {stager.Put(2 * kMiB)};
    EXPECT_TRUE(Registered(slots[0]->data).empty());
    driver.Install();
    slots.push_back(stager.Put(2 * kMiB));
    for (const auto& slot : slots) {
      const Pages alias = Registered(slot->data + kMiB);
      ASSERT_EQ(alias.size(), kMiB);
      EXPECT_FALSE(driver.registered.contains(slot->data));
      alias[0] = std::byte{0};
      EXPECT_EQ(slot->data[kMiB], std::byte{0});
    }
    EXPECT_EQ(LockedBytes(), 4 * kMiB);
    EXPECT_EQ(stager->stats().cuda_registered_bytes, 4 * kMiB);
    EXPECT_EQ(stager->stats().pinned_bytes_by_owner.at("own"), 4 * kMiB);
    slots.clear();
    stager->Close();
    EXPECT_TRUE(driver.registered.empty());
  });
}

TEST_F(PinningTest, ARefusedRegistrationLeavesNothingHalfPinned) {
  InChild([&] {
    const Warnings warnings;
    driver.accept = [] { return false; };
    driver.Install();
    Stager stager(config);
    const Slots held = stager.PutMany(2, 2 * kMiB);
    EXPECT_TRUE(Intact(*held[0]));
    EXPECT_EQ(LockedBytes(), 0U);
    EXPECT_EQ(stager->stats().pinned_bytes_by_owner.at("own"), 0U);
    EXPECT_EQ(stager->stats().pin_failures_by_reason.at("cuda"), 2U);
    EXPECT_EQ(warnings.Count(), 1);
    EXPECT_EQ(warnings.Count({"REFUSED (2)", "2 MiB"}), 1);
  });
}

TEST_F(PinningTest, ASlowPinHoldsUpNeitherCallersWithRoomNorDestructors) {
  InChild([&] {
    Stager stager(config);
    auto slot = stager.Put(2 * kMiB);
    auto peers = AsPeer(*slot);
    driver.Install();
    std::promise<void> entered;
    std::promise<void> may_leave;
    driver.accept = [&] {
      entered.set_value();
      may_leave.get_future().wait();
      return true;
    };
    auto growth = std::async(std::launch::async, [&] { return stager.Put(3 * kMiB); });
    entered.get_future().wait();
    stager->PinPeerSegment(peers);
    peers.reset();
    slot.reset();
    EXPECT_EQ(stager.Put(2 * kMiB)->tier, Tier::kArena);
    EXPECT_EQ(stager->stats().live_slots, 0U);
    may_leave.set_value();
    EXPECT_EQ(growth.get()->tier, Tier::kArena);
  });
}

TEST_F(PinningTest, OverlappingRangesPinExactlyTheirUnion) {
  InChild([&] {
    driver.Install();
    const Pages pages = MapPages(10);
    const auto expect_pinned = [](std::uint64_t count) {
      EXPECT_EQ(LockedBytes(), count * PageSize());
      EXPECT_EQ(PinStats().cuda_registered_bytes, count * PageSize());
      EXPECT_EQ(PinStats().pinned_bytes_by_owner.at("user"), count * PageSize());
    };
    std::optional<PinnedRange> left(PinRequest{.range = Slice(pages, 0, 6), .read_only = true});
    std::optional<PinnedRange> right(PinRequest{.range = Slice(pages, 4, 8)});
    std::optional<PinnedRange> unaligned(PinRequest{.range = pages.subspan(2 * PageSize() - 1, 2)});
    EXPECT_TRUE(right->locked() && right->registered());
    EXPECT_FALSE(driver.registered.at(pages.data()).read_only);
    EXPECT_EQ(Registered(Slice(pages, 5, 6).data()).size(), 3 * PageSize());
    expect_pinned(8);
    unaligned.reset();
    left.reset();
    expect_pinned(4);

    driver.accept = [calls = 0]() mutable { return ++calls > 1; };
    std::optional<PinnedRange> refused(PinRequest{.range = pages});
    EXPECT_FALSE(refused->locked() || refused->registered());
    EXPECT_TRUE(Mentions(refused->refusal(), {"REFUSED"}));
    expect_pinned(4);
    refused.reset();
    right.reset();
    expect_pinned(0);
  });
}

TEST_F(PinningTest, ReadOnlyPagesAreFaultedInByReading) {
  InChild([&] {
    driver.Install();
    const Pages pages = MapPages(8, PROT_READ);
    const PinnedRange pin({.range = pages, .read_only = true});
    EXPECT_TRUE(pin.locked() && pin.registered() && AllResident(pages));
    EXPECT_TRUE(driver.registered.at(pages.data()).read_only);
  });
}

TEST(Prefault, ReachesEveryPageAndChangesNoByte) {
  const Pages pages = MapPages(10'001);
  const Pages touched = Slice(pages, 0, 100);
  pages[PageSize()] = std::byte{9};
  Touch(touched, Fault::kWrite);
  EXPECT_TRUE(AllResident(touched));
  EXPECT_TRUE(Prefault(pages, Fault::kWrite));
  EXPECT_TRUE(AllResident(pages));
  EXPECT_EQ(pages[PageSize()], std::byte{9});
  ::munmap(pages.data(), pages.size());
}

TEST_F(PinningTest, PinningARetiredPeersSegmentDoesNotFillItAgain) {
  Stager stager(config);
  const auto slot = stager.Put(2 * kMiB);
  const auto peers = AsPeer(*slot);
  slot->segment->Discard();
  const PinnedRange pin({.range = {peers->data(), peers->size()}, .owner = Owner::kPeer});
  EXPECT_FALSE(AllResident({peers->data(), PageSize()}));
}

TEST_F(PinningTest, AMissingDriverOrDeviceWarnsOnce) {
  InChild([&] {
    const Warnings warnings;
    for (const int ordinal : {9999, 9999, 9998}) device::StartRegistration(ordinal);
    EXPECT_EQ(warnings.Count({"CUDA device"}), 1);
    Stager stager(config);
    EXPECT_TRUE(Registered(stager.Put(1)->data).empty());
  });
}

}  // namespace
}  // namespace tensorferry::memory
