// Pinning the caller's memory.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <fstream>
#include <future>

#include "gpu/gpu.h"
#include "support/child.h"
#include "support/scarcity.h"
#include "support/warnings.h"

namespace tensorferry::testing {
namespace {

const std::uint64_t kPage = ::getpagesize();

// Pages of the pattern with seed 1.
class Region {
 public:
  explicit Region(std::uint64_t pages, int file = -1, int protection = PROT_READ | PROT_WRITE,
                  int sharing = MAP_SHARED)
      : bytes_(static_cast<std::byte*>(::mmap(nullptr, pages * kPage, protection,
                                              file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : sharing,
                                              file, 0)),
               pages * kPage) {
    if (file < 0) FillPattern(bytes_, 1);
  }
  ~Region() { ::munmap(bytes_.data(), bytes_.size()); }
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;

  std::span<std::byte> all() const { return bytes_; }
  std::span<std::byte> Pages(std::uint64_t first, std::uint64_t end) const {
    return bytes_.subspan(first * kPage, (end - first) * kPage);
  }
  TensorRef Ref() const { return {"x", bytes_.data(), kUInt8, {std::ssize(bytes_)}}; }

 private:
  std::span<std::byte> bytes_;
};

class Pins : public GpuTest {
 protected:
  double Stat(const std::string& name) const { return observer_.stats().at(name); }

  io::Fd OpenPatternFile(std::uint64_t pages) const {
    const std::string path = node.spill.path() + "/checkpoint";
    const Region bytes(pages);
    std::ofstream(path).write(reinterpret_cast<const char*>(bytes.all().data()),
                              std::ssize(bytes.all()));
    return io::Fd::Open([&] { return ::open(path.c_str(), O_RDWR | O_CLOEXEC); });
  }

 private:
  Config Unpinned() const {
    Config unpinned = config;
    unpinned.pin_max = 0;
    return unpinned;
  }

  Endpoint observer_{"", Unpinned()};
};

TEST_F(Pins, OverlappingRangesLockExactlyTheirUnionAndGiveItBack) {
  const Region region(10);
  const std::uint64_t before = LockedBytes();
  const auto expect_pinned = [&](std::uint64_t pages) {
    EXPECT_EQ(LockedBytes() - before, pages * kPage);
    EXPECT_EQ(Stat("cuda_registered_bytes"), pages * kPage);
  };
  std::optional<Pin> left(std::in_place, region.Pages(0, 6), 0);
  EXPECT_TRUE(left->locked() && left->registered()) << left->reason();
  EXPECT_EQ(left->reason(), "");
  expect_pinned(6);
  std::optional<Pin> right(region.Pages(4, 8));
  std::optional<Pin> unaligned(region.all().subspan(2 * kPage - 1, 2));
  expect_pinned(8);
  left.reset();
  EXPECT_EQ(LockedBytes() - before, 6 * kPage);
  right.reset();
  EXPECT_EQ(LockedBytes() - before, 2 * kPage);
  EXPECT_EQ(Stat("cuda_registered_bytes"), 2);
  unaligned.reset();
  expect_pinned(0);
}

TEST_F(Pins, CopiesAreSplitAtTheEdgesOfRegistrations) {
  const Region region(12);
  const Pin first(region.Pages(1, 5), 0);
  const Pin second(region.Pages(3, 7));
  const Pin third(region.Pages(9, 11));
  const TensorRef tensor = stream.Pattern(12 * kPage, 0);
  CopyTensor(region.Ref(), OutOf(tensor)).Wait(kPatient);
  EXPECT_TRUE(stream.Holds(tensor, 1));
  CopyTensor(stream.Pattern(12 * kPage, 2), OutOf(region.Ref())).Wait(kPatient);
  EXPECT_TRUE(HasPattern(region.all(), 12 * kPage, 2));
  EXPECT_EQ(Stat("device_bytes_total"), 24 * kPage);
  EXPECT_TRUE(Mentions(Endpoint("", config).metrics_text(),
                       {"via=\"direct\"} " + std::to_string(16 * kPage)}));
}

TEST_F(Pins, TheCallersOwnCopiesWorkWhateverSharesTheirPages) {
  const Region region(10);
  const TensorRef tensor = stream.Pattern(10 * kPage, 0);
  const auto part = [&](std::size_t begin, std::size_t end) {
    return region.all().subspan(begin, end - begin);
  };
  // Neighbours, of which the third is not pinned, and then a view across the first two.
  const std::array parts = {part(64, 9000), part(9000, 20'000), part(20'000, 30'000),
                            part(30'000, 40'000), part(100, 12'000)};
  std::vector<Pin> pins;
  const auto copy_each = [&](std::size_t count) {
    for (const auto one : std::span(parts).first(count))
      EXPECT_NO_THROW(stream.Upload(one, tensor.data));
  };
  for (const int index : {0, 1, 3}) EXPECT_TRUE(pins.emplace_back(parts[index], 0).registered());
  copy_each(4);
  EXPECT_TRUE(pins.emplace_back(parts[4]).registered());
  copy_each(5);
  for (; !pins.empty(); copy_each(4)) pins.pop_back();
}

TEST_F(Pins, ARangeIsRegisteredWholeAndInPiecesOnlyIfThatIsRefused) {
  REQUIRE_STAND_IN();
  // Pages that are only read all share one of zeros.
  const io::Fd zeros = io::Fd::Open([] { return ::open("/dev/zero", O_RDONLY | O_CLOEXEC); });
  const Region region((kGiB + kMiB) / kPage, zeros.get(), PROT_READ, MAP_PRIVATE);
  const TensorRef tensor = stream.Pattern(2 * kMiB, 0);
  {
    const Pin whole(region.all(), 0);
    EXPECT_EQ(DriverCount("cuMemHostRegister"), 1);
    EXPECT_NO_THROW(stream.Upload(region.all().last(2 * kMiB), tensor.data));
  }
  FailCalls("cuMemHostRegister", CUDA_ERROR_INVALID_VALUE, 0, 1);
  const Pin pieces(region.all());
  EXPECT_TRUE(pieces.registered()) << pieces.reason();
  CopyTensor({"x", region.all().last(2 * kMiB).data(), kUInt8, tensor.shape}, OutOf(tensor))
      .Wait(kPatient);
  EXPECT_EQ(Stat("bounce_buffer_bytes"), 0);
}

TEST_F(Pins, AReadOnlyCheckpointIsPinnedAndCopied) {
  const io::Fd file = OpenPatternFile(64);
  const Region checkpoint(64, file.get(), PROT_READ);
  const Pin pin(checkpoint.all(), 0);
  // Some real GPUs cannot register read-only memory.
  if (LoadDriver()) {
    EXPECT_TRUE(pin.locked() && pin.registered()) << pin.reason();
  }
  const TensorRef tensor = stream.Pattern(64 * kPage, 0);
  CopyTensor(checkpoint.Ref(), OutOf(tensor));
  EXPECT_TRUE(stream.Holds(tensor, 1));
}

TEST_F(Pins, ARefusedRegistrationUndoesOnlyWhatThatCallTook) {
  REQUIRE_STAND_IN();
  const Warnings warnings;
  const Region region(10);
  const Pin kept(region.Pages(4, 6), 0);
  FailCalls("cuMemHostRegister", CUDA_ERROR_OUT_OF_MEMORY, 0, 1);
  const Pin refused(region.all());
  EXPECT_FALSE(refused.locked() || refused.registered());
  EXPECT_TRUE(Mentions(refused.reason(), {"CUDA_ERROR_OUT_OF_MEMORY"}));
  EXPECT_TRUE(kept.locked() && kept.registered());
  EXPECT_EQ(LockedBytes(), 2 * kPage);
  EXPECT_EQ(DriverCount("registered bytes"), 2 * kPage);
  EXPECT_EQ(warnings.Count(), 1);
}

TEST_F(Pins, AWritableMappingOfADiskFileIsRefusedAndStillCopied) {
  REQUIRE_STAND_IN();
  const io::Fd file = OpenPatternFile(8);
  const Region region(8, file.get());
  const Pin pin(region.all(), 0);
  EXPECT_EQ(pin.registered(), pin.locked());
  const TensorRef tensor = stream.Pattern(8 * kPage, 0);
  CopyTensor(region.Ref(), OutOf(tensor));
  EXPECT_TRUE(stream.Holds(tensor, 1));
}

TEST_F(Pins, UnpinningWaitsForACopyAndHoldsUpNoOther) {
  const Region region(8);
  const TensorRef tensor = stream.Pattern(8 * kPage, 0);
  std::optional<Pin> pin(std::in_place, region.all(), 0);
  const Stream other;
  const TensorRef elsewhere = other.Pattern(8 * kPage, 0);
  CopyTensor(region.Ref(), OutOf(elsewhere)).Wait(kPatient);
  Gate gate(stream);
  CopyTensor(region.Ref(), OutOf(tensor));
  auto unpinned = std::async(std::launch::async, [&] { pin.reset(); });
  EXPECT_EQ(unpinned.wait_for(200ms), std::future_status::timeout);
  if (LoadDriver()) CopyTensor(PatternTensor(8 * kPage, 3), OutOf(elsewhere)).Wait(kPatient);
  gate.Open();
  unpinned.get();
  FillPattern(region.all(), 2);
  EXPECT_TRUE(stream.Holds(tensor, 1));
}

TEST_F(Pins, AnUnreadableRangeIsAnError) {
  const Region region(4);
  ASSERT_EQ(::mprotect(region.Pages(2, 3).data(), kPage, PROT_NONE), 0);
  EXPECT_TRUE(Raises<InvalidArgument>([&] { Pin(region.all()); }, {"not readable"}));
  EXPECT_EQ(Stat("pinned_bytes"), 0);
  EXPECT_TRUE(Mentions(Pin({}).reason(), {"empty"}));
}

TEST(PinsWithoutPrivilege, ALimitOfZeroLocksNothingWarnsOnceAndStillRegisters) {
  const Sandbox node;
  InChild([&] {
    const Stream stream;
    LimitLocking(0, node.shm.path());
    const Warnings warnings;
    const Region region(10);
    const Pin left(region.Pages(0, 6), 0);
    const Pin right(region.Pages(4, 10));
    EXPECT_EQ(LockedBytes(), 0);
    EXPECT_FALSE(right.locked());
    EXPECT_TRUE(right.registered());
    EXPECT_TRUE(Mentions(right.reason(), {"EPERM", "RLIMIT_MEMLOCK"}));

    Config config = node.config();
    config.spill_max = 0;
    Endpoint endpoint("", config);
    EXPECT_TRUE(
        HasPattern(endpoint.Get(endpoint.Put({stream.Pattern(kMiB, 1)}))["x"].bytes(), kMiB, 1));
    EXPECT_EQ(LockedBytes(), 0);
    EXPECT_EQ(warnings.Count(), 1);
  });
}

}  // namespace
}  // namespace tensorferry::testing
